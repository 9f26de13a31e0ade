"""Take out the rounding that mlx-lm does in 16 bits whatever dtype its model is then cast to.

That rounding belongs to the 16-bit run. Left in a finer one, it would be taken for a fault in the logic.
"""

import importlib.util
import inspect
import re
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import utils

from parity_lib.common.precision import Precision
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.hooks import replace_call

HALVES = ("bfloat16", "float16")
ROUNDED_CONSTANT = re.compile(rb"torch\.tensor\(.*dtype=torch\.bfloat16")
IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__")


def undo_rounding(model: Any, checkpoint: Checkpoint, precision: Precision | None) -> tuple[str, ...]:
    """Change a model that has been cast to `precision`, and return a note on each change."""
    if precision in (None, "bfloat16"):
        return ()
    notes = []
    if names := restore_tensors(model, checkpoint):
        notes.append(
            f"mlx-lm computes {len(names):,} of the tensors, such as {names[0]}, in the checkpoint's 16 bits as it "
            f"loads them. For the {precision} run, parity computed them in float32."
        )
    constants = {} if _reference_rounds_too(checkpoint) else _restore_constants(model, getattr(mx, str(precision)))
    for (owner, value), rounded in constants.items():
        notes.append(
            f"mlx-lm's {owner} rounds the constant {value:.6g} to {rounded:.6g} whatever the dtype. For the "
            f"{precision} run, parity kept it in {precision}."
        )
    return tuple(notes)


def _reference_rounds_too(checkpoint: Checkpoint) -> bool:
    """A few models define a constant in bfloat16, as it was in training. Their source is read, and not imported."""
    package = importlib.util.find_spec("transformers")
    folder = Path(str(package and package.origin)).with_name("models") / str(checkpoint.config.get("model_type"))
    return any(ROUNDED_CONSTANT.search(file.read_bytes()) for file in folder.glob("modeling_*.py"))


def _finer(dtype: Any, other: Any) -> bool:
    floats = all(mx.issubdtype(each, mx.floating) for each in (dtype, other))
    return floats and mx.finfo(dtype).eps < mx.finfo(other).eps


def restore_tensors(model: Any, checkpoint: Checkpoint) -> list[str]:
    """`sanitize` adds 1 to norms, or folds multipliers in, in the stored dtype. Do that again in float32.

    Only a tensor that has the very bits of mlx-lm's is replaced, so one that was changed or quantized stays as it is.
    """
    port = next((module for module in model.modules() if hasattr(module, "sanitize")), None)
    if port is None:
        return []
    try:
        stock, exact = _lazy_tensors(checkpoint), _computed_in_float32(checkpoint)
    except Exception:  # a port of the user's own, of a model that mlx-lm cannot load
        return []
    restored = []
    for name, own in tree_flatten(port.parameters()):
        if name not in exact or not _finer(own.dtype, stock[name].dtype):
            continue
        rounded, value = stock.pop(name).astype(own.dtype), exact.pop(name).astype(own.dtype)
        if mx.array_equal(own, rounded) and not mx.array_equal(own, value):
            port.update(tree_unflatten([(name, value)]))
            restored.append(name)
    return restored


def _lazy_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    """Nothing is read from disk until it is used."""
    model, _ = utils.load_model(checkpoint.folder, lazy=True, trust_remote_code=checkpoint.trust_remote_code)
    return dict(tree_flatten(model.parameters()))


def _computed_in_float32(checkpoint: Checkpoint) -> dict[str, Any]:
    """The tensors that the loader does not take as they are, as it makes them from a float32 copy of the files."""
    load, stored = mx.load, {}

    def load_widened(*arguments: Any, **options: Any) -> dict[str, Any]:
        tensors: Any = load(*arguments, **options)
        wide = {name: t.astype(mx.float32) if _finer(mx.float32, t.dtype) else t for name, t in tensors.items()}
        stored.update({id(tensor): tensor for tensor in wide.values()})
        return wide

    def in_place(operation: Any) -> Any:
        return lambda tensor, other: (stored.pop(id(tensor), None), operation(tensor, other))[1]

    changing = {name: in_place(getattr(mx.array, name)) for name in IN_PLACE}
    with mock.patch.object(mx, "load", load_widened), mock.patch.multiple(mx.array, **changing):
        return {name: tensor for name, tensor in _lazy_tensors(checkpoint).items() if id(tensor) not in stored}


class _Core:
    """`mlx.core` as one module's `__call__` sees it. A single number that it asks for in 16 bits comes in `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.searching = dtype, True
        self.rounded: dict[float, float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    def array(self, value: Any, dtype: Any = None) -> Any:
        if not isinstance(value, float) or dtype is None or not _finer(self.dtype, dtype):
            return mx.array(value, dtype)
        asked, kept = mx.array(value, dtype), mx.array(value, self.dtype)
        if self.searching and asked.item() != kept.item():
            self.rounded[value] = float(asked)
        return kept if value in self.rounded else asked


def _restore_constants(model: Any, dtype: Any) -> dict[tuple[str, float], float]:
    """Only single numbers, and only in mlx-lm's own classes: arrays in 16 bits, and the user's code, are judged."""
    cores = [(module, _Core(dtype)) for module in model.modules() if _may_round_constants(type(module).__call__)]
    undos = [replace_call(module, _with_core(type(module).__call__, core)) for module, core in cores]
    if cores:
        with suppress(Exception):  # the user's module need not take ids; then nothing is found, and nothing changes
            model(mx.array([[0, 0]]))
    for (_, core), undo in zip(cores, undos, strict=True):
        core.searching = False
        if not core.rounded:
            undo()
    return {(type(module).__name__, value): to for module, core in cores for value, to in core.rounded.items()}


def _may_round_constants(call: Any) -> bool:
    if not inspect.isfunction(call) or not call.__module__.startswith("mlx_lm."):
        return False
    return "array" in call.__code__.co_names and any(name in call.__code__.co_names for name in HALVES)


def _with_core(call: Any, core: _Core) -> Callable[..., Any]:
    """The same code with another `mx`, so that no other model in this process is affected."""
    names = call.__globals__ | {"mx": core}
    copy = types.FunctionType(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    copy.__kwdefaults__ = call.__kwdefaults__
    return copy
