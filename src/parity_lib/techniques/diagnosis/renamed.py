"""Find the reference's tensors in a port that names, fuses and orders them in its own way."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.precision import Precision
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tensor_files import Stored, rounded
from parity_lib.runtime.weights.diffs import FARTHEST_QUANTIZED, TensorDiff
from parity_lib.runtime.weights.loaded import bare, tensor_diff

SKETCH = 128


def lies_in(name: str, module: str) -> bool:
    return bare(name).startswith(f"{bare(module)}.")


def save_tensors(runner: Runner, module: str, path: Path) -> None:
    """All that lie in this module of the candidate."""
    tensors = runner.weights({}) if runner.weights else ()
    save_file({name: to_float32(tensor) for name, tensor in tensors if lies_in(name, module)}, path)


def renamed_tensors(runner: Runner, module: str, pool: Path, precision: Precision, folder: Path) -> list[TensorDiff]:
    """Those of this module of the reference that the candidate holds with other values. Each is put in the folder."""
    theirs, found = list(load_file(pool).values()), []
    for name, parameter in runner.model.named_parameters():
        if lies_in(name, module) and parameter.ndim:
            own = to_float32(parameter)
            rows = own.reshape(-1, own.shape[-1])
            if (values := _nearest_rows(rows, theirs)) is None or np.array_equal(values, rounded(rows, precision)):
                continue
            if diff := tensor_diff(name, Stored.of(own), values.reshape(own.shape), precision):
                save_file({"value": values.reshape(own.shape)}, folder / f"{bare(name)}.safetensors")
                found.append(diff)
    return found


def _nearest_rows(rows: Array, tensors: list[Any]) -> Array | None:
    """For each row, the candidate's nearest. A port may store a matrix transposed."""
    width = rows.shape[1]
    sketch = np.random.default_rng(0).standard_normal((width, SKETCH), np.float32)
    for matrices in (tensors, [each.T for each in tensors if each.ndim == 2]):
        if fitting := [each.reshape(-1, width) for each in matrices if each.ndim and each.shape[-1] == width]:
            pool = np.concatenate(fitting)
            ours, theirs = (rows @ sketch).astype(float), (pool @ sketch).astype(float)
            found = pool[(np.square(theirs).sum(axis=1) - 2 * ours @ theirs.T).argmin(axis=1)]
            if np.linalg.norm(found - rows) < FARTHEST_QUANTIZED * np.linalg.norm(rows):
                return found
    return None
