"""Tensors that are read only when they are asked for, so that a model is never dequantized whole."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from parity_lib.runtime.runner import WeightMismatch, WeightMismatchError

Readers = dict[str, Callable[[], Any]]
"""For each tensor, by transformers' name, what gives its values."""


def read_together(names: Iterable[str], convert: Callable[[], dict[str, Any]]) -> Readers:
    """For tensors that one conversion makes. Each is held from the first read of any until its own."""
    waiting: dict[str, Any] = {}

    def read(name: str) -> Any:
        if name not in waiting:
            waiting.update(convert())
        if name not in waiting:
            raise WeightMismatchError(WeightMismatch(f"it has no {name}"))
        return waiting.pop(name)

    return {name: partial(read, name) for name in names}
