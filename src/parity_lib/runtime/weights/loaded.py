"""The settings and tensors that a model really holds once it is loaded. Each job takes the runner first."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.precision import EPSILON
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.function import module_of
from parity_lib.runtime.roles import WRAPPERS, role_of
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tensor_files import Stored, read_tensors
from parity_lib.runtime.weights.diffs import FEW, TensorDiff, Value
from parity_lib.runtime.weights.values import compare_values

SUSPICIOUS = ("shifted", "scaled", "changed", "missing")
IDLE = re.compile(
    r"^_|dtype|version|token_id|drop|cache|^output_|^return_|^init|label|^quantization|^architectures|^model_type"
    r"|^auto_map|^transformers|^chunk_size|^pretraining_tp|^tie_|^max_position|^task_specific|compile|^problem_type"
)
"""Settings that do not change a forward pass, or whose effect shows elsewhere."""
ALIASES = {
    r"(rope_parameters\.)?(full_attention\.)?rope_theta|global_rope_theta": "rope_theta",
    r"rope_parameters\.sliding_attention\.rope_theta|local_rope_theta|rope_local_base_freq": "local rope_theta",
    r"rope_(parameters|scaling)\.(rope_)?type": "rope_type",
    r"rope_(parameters|scaling)\.factor": "rope factor",
    r"(rms_|layer_)?norm_eps(ilon)?": "norm epsilon",
    r"hidden_act(ivation)?|activation_function": "activation",
}


def read_settings(runner: Runner) -> dict[str, Value]:
    """Those of transformers' config or of mlx-lm's arguments, under one name where the two spell it differently."""
    model = module_of(runner)
    if dataclasses.is_dataclass(arguments := getattr(model, "args", None)):
        given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(arguments)}
        # Without a scaling, mlx-lm's RoPE is the default one.
        given |= {"rope_type": "default"} if given.get("rope_scaling", {}) is None else {}
    else:
        modules = [module for _, module in model.named_modules()] if model is not None else []
        config = next(
            (module.config for module in modules if hasattr(getattr(module, "config", None), "to_dict")), None
        )
        given = config.get_text_config().to_dict() if config else {}
    return {_alias(name): value for name, value in _flat(given) if not IDLE.search(name)}


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Value]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif isinstance(value, int | float | str) or (value is None and name == "sliding_window"):
            yield f"{prefix}{name}", str(value) if isinstance(value, bool) else value


def _alias(name: str) -> str:
    return next((alias for pattern, alias in ALIASES.items() if re.fullmatch(pattern, name)), name)


def changed_tensors(runner: Runner, source: Checkpoint, folder: Path) -> list[TensorDiff]:
    """Its tensors that are not the checkpoint's of the same name. Each is written to the folder, under that name."""
    if runner.weights is None:
        return []
    stored = read_tensors(source.folder)
    names = {bare(name): name for name in stored}
    found = []
    for own_name, tensor in runner.weights({name: list(each.shape) for name, each in stored.items()}):
        name = names.pop(bare(own_name), None)
        if name is None or not stored[name].readable or tuple(tensor.shape) != stored[name].shape:
            continue
        if (runner.quantized and len(tensor.shape) > 1) or role_of(name, source.config) != "text":
            continue
        values = to_float32(tensor)
        if fate := _fate(stored[name], values, runner):
            save_file({"value": values}, folder / f"{bare(name)}.safetensors")
            formats = (stored[name].format, runner.precision)
            found.append(TensorDiff(name=name, size=values.size, dimensions=values.ndim, formats=formats, **fate))
    return found


def bare(name: str) -> str:
    return WRAPPERS.sub("", name.replace("_orig_mod.", ""))


def _fate(stored: Stored, values: Array, runner: Runner) -> dict[str, Any] | None:
    live = Stored("float32", values.shape, lambda: values.reshape(-1).view(np.uint8))
    if all(map(np.array_equal, stored.chunks(), live.chunks())):
        return None
    fate = compare_values(stored, live)
    # A matrix that had to be probed comes back with the rounding of its layer in most of its values.
    slight = fate.get("distance", 1) < 4 * EPSILON[runner.precision or "float32"] and fate.get("amount", 1) >= FEW
    return fate if fate["fate"] in SUSPICIOUS and not slight else None
