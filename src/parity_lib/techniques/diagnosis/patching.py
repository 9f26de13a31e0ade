"""Run the torch reference with the candidate's values put in at each hook, so that no error is handed on."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.trace import DEPTH, ScoringRequest
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.diagnosis.activations import LOGITS, by_position, first_tensor, is_layer, tapped_modules
from parity_lib.techniques.diagnosis.suspects import span_logits

HUGE = 1e30


@dataclass(frozen=True)
class Compared:
    """One hook. The arrays have a mean square for each position."""

    module: str
    error: Array
    size: Array


def patch(
    runner: Runner, span: ScoringRequest, hooks: Path, whole_layers: bool, exact: Path, first: bool
) -> dict[str, Compared]:
    """The `first` run is the float32 one: it is compared with the candidate, and leaves its values in `exact`.

    Any later run is compared with those, and so gives each hook's floor. The hooks come in the order in which they ran.
    """
    found: dict[str, Compared] = {}
    with safe_open(hooks, "np") as file, ExitStack() as stack:
        stored = json.loads(file.metadata()["hooks"])

        def compare(hook: str, module: str, own: Array | None) -> Array | None:
            theirs, path = file.get_tensor(stored[hook]), exact / f"{whole_layers}-{list(stored).index(hook)}.npy"
            if own is None or own.shape != theirs.shape or hook in found or not (first or path.exists()):
                return None
            if first:
                np.save(path, own)
            expected, other = (own, theirs) if first else (np.load(path), own)
            found[hook] = _compared(module, expected, other, hook == LOGITS)
            return theirs

        def put(hook: str, module: str, tensor: Any) -> Any:
            own = by_position(tensor, 1, len(span.ids))
            theirs = compare(hook, module, None if own is None else own[0])
            return tensor if theirs is None else tensor.new_tensor(theirs).reshape(tensor.shape)

        for name, (path, module) in tapped_modules(runner.model).items():
            for side, attach in (("in", _entering), ("out", _leaving)):
                if (hook := f"{name}:{side}") in stored and (is_layer(hook) or not whole_layers):
                    stack.callback(attach(module, lambda tensor, hook=hook, path=path: put(hook, path, tensor)).remove)
        logits = span_logits(runner, span)
        if LOGITS in stored:
            compare(LOGITS, "the logits", logits)
    return found


def count_layers(runner: Runner) -> int:
    return sum(is_layer(f"{name}:out") for name in tapped_modules(runner.model))


def _swapped(values: Any, put: Callable[..., Any]) -> Any:
    if (tensor := first_tensor(values)) is None:
        return lambda value: value
    instead = put(tensor)
    return lambda value: instead if value is tensor else value


def _entering(module: Any, put: Callable[..., Any]) -> Any:
    def handle(_module: Any, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
        swap = _swapped([*given, *options.values()], put)
        return tuple(map(swap, given)), {name: swap(value) for name, value in options.items()}

    return module.register_forward_pre_hook(handle, with_kwargs=True)


def _leaving(module: Any, put: Callable[..., Any]) -> Any:
    def handle(_module: Any, _given: Any, output: Any) -> Any:
        swap = _swapped(output, put)
        return tuple(map(swap, output)) if type(output) is tuple else swap(output)

    return module.register_forward_hook(handle)


def _compared(module: str, expected: Array, other: Array, logits: bool) -> Compared:
    """A position that the reference cannot compute, since its input is broken already, has no error of its own."""
    expected, other = expected.astype(float), other.astype(float)
    with np.errstate(all="ignore"):
        if logits:
            expected, other = (np.maximum(each, each.max(1, keepdims=True) - DEPTH) for each in (expected, other))
        difference = other - expected
        difference -= difference.mean(axis=1, keepdims=True) * logits  # a constant added to all is no error
        error = np.nan_to_num(np.square(difference).mean(axis=1), nan=HUGE, posinf=HUGE)
        sizes = [np.nan_to_num(np.square(each).mean(axis=1), posinf=0) for each in (expected, other)]
    return Compared(module, np.where(np.isfinite(expected).all(axis=1), error, 0.0), np.maximum(*sizes))
