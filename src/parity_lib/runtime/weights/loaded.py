"""The settings and tensors that a model really holds once it is loaded. Each job takes the runner first."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.function import module_of
from parity_lib.runtime.roles import WRAPPERS, role_of
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tensor_files import Stored, read_tensors, rounded
from parity_lib.runtime.weights.diffs import FEW, TensorDiff, Value
from parity_lib.runtime.weights.values import compare_values

MOST_BYTES, CHUNK = 2**31, 2**18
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
    r"rope_(parameters|scaling)\.truncate": "rope truncate",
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


def differing_settings(ours: dict[str, Value], theirs: dict[str, Value]) -> dict[str, tuple[Value, Value]]:
    """Of those that both have."""
    return {
        name: (ours[name], theirs[name]) for name in sorted(ours.keys() & theirs.keys()) if ours[name] != theirs[name]
    }


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Value]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif name == "layer_types" and value:
            yield name, layer_pattern(value)
        elif isinstance(value, int | float | str) or (value is None and name == "sliding_window"):
            yield f"{prefix}{name}", str(value) if isinstance(value, bool) else value


def layer_pattern(kinds: list[str]) -> str:
    """A letter for each layer, such as SSF for two that slide and a full one."""
    return "".join(str(kind)[:1].upper() for kind in kinds)


def _alias(name: str) -> str:
    return next((alias for pattern, alias in ALIASES.items() if re.fullmatch(pattern, name)), name)


def changed_tensors(runner: Runner, source: Checkpoint, folder: Path) -> list[TensorDiff]:
    """Its tensors that are not the checkpoint's of the same name. The first are written to the folder, by that name."""
    if runner.weights is None:
        return []
    stored = read_tensors(source.folder)
    names = {bare(name): name for name in stored}
    found, room = [], MOST_BYTES
    for own_name, tensor in runner.weights({name: list(each.shape) for name, each in stored.items()}):
        name = names.pop(bare(own_name), None)
        if name is None or not stored[name].readable or tuple(tensor.shape) != stored[name].shape:
            continue
        if (runner.quantized and len(tensor.shape) > 1) or role_of(name, source.config) != "text":
            continue
        if _is_cast(stored[name], tensor):
            continue
        if diff := tensor_diff(name, stored[name], values := to_float32(tensor), runner.precision):
            found.append(diff)
            if (room := room - values.nbytes) > 0:
                save_file({"value": values}, folder / f"{bare(name)}.safetensors")
    return found


def take_tensors(
    model: Any, folder: Path, names: Collection[str], stack: ExitStack, beyond: Precision = "float32"
) -> int:
    """Put those that were written in a torch model, until the stack closes. In place, so that tied ones stay tied.

    It takes only the change that goes `beyond` the rounding of its own values.
    """
    wanted, taken = set(map(bare, names)), 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if bare(name) in wanted and (path := folder / f"{bare(name)}.safetensors").exists():
            stack.callback(setattr, parameter, "data", parameter.data)
            own = to_float32(parameter)
            parameter.data = parameter.new_tensor(load_file(path)["value"] + (own - rounded(own, beyond)))
            taken += 1
    return taken


def _is_cast(stored: Stored, tensor: Any) -> bool:
    """The usual case, found with no copy of the whole tensor."""
    flat, dtype = tensor.reshape(-1), str(tensor.dtype).rpartition(".")[2]
    live = (to_float32(flat[start : start + CHUNK]) for start in range(0, stored.size, CHUNK))
    own = stored.chunks(CHUNK) if dtype == stored.format else (rounded(each, dtype) for each in stored.chunks(CHUNK))
    return all(map(np.array_equal, own, live))


def bare(name: str) -> str:
    return WRAPPERS.sub("", name.replace("_orig_mod.", ""))


def tensor_diff(name: str, stored: Stored, values: Array, precision: Precision | None) -> TensorDiff | None:
    """None where rounding explains the values."""
    found = compare_values(stored, Stored.of(values))
    # A matrix that had to be probed comes back with the rounding of its layer in most of its values.
    slight = (
        found.get("distance", 1) < EPSILON[precision or "float32"] / 2 + 4 * EPSILON["float32"]
        and found.get("amount", 1) >= FEW
    )
    if found["fate"] not in SUSPICIOUS or slight:
        return None
    pairs = zip(stored.chunks(), Stored.of(values).chunks(), strict=True)
    if all(np.allclose(*pair, rtol=EPSILON[precision or "float32"], atol=2**-24) for pair in pairs):  # rounded twice
        return None
    return TensorDiff(name=name, size=values.size, dimensions=values.ndim, formats=(stored.format, precision), **found)
