"""Logits without a pass through the layers for each: a few rows at a time, or from hidden states that were kept."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from parity_lib.common.arrays import Array, to_float32

_body_output = ContextVar[list[Any] | None]("the body's output", default=None)
"""Cases that walk through the layers together each have their own."""


def logit_chunks(model: Any, logits: Any, ids: list[int], rows: int) -> Iterator[Any]:
    """The model's own `forward` makes each chunk, so whatever it does after its head, such as a soft cap, is done."""
    body = model.base_model
    if body is not model and "forward" not in vars(body):
        body.forward = partial(_once, body.forward)
    kept: list[Any] = []
    for places in torch.arange(len(ids), device=model.device).split(rows):
        token = _body_output.set(kept)
        try:
            chunk = logits(ids, logits_to_keep=places)
        finally:
            _body_output.reset(token)
        yield chunk


def _once(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if (kept := _body_output.get()) is None:
        return forward(*arguments, **options)
    if not kept:
        kept.append(forward(*arguments, **options))
    return kept[0]


class Head:
    """The input of a model's last matrix, which is far smaller than its logits."""

    def __init__(self, head: Any, logits: Callable[[list[int]], Any]) -> None:
        self.logits = logits
        self.seen, self.instead = (ContextVar[Any](name, default=None) for name in ("seen", "instead"))
        head.register_forward_pre_hook(self._enter)

    def _enter(self, _head: Any, given: tuple[Any, ...]) -> Any:
        self.seen.set(given[0])
        return None if (hidden := self.instead.get()) is None else (given[0].new_tensor(hidden), *given[1:])

    def hidden_states(self) -> Array | None:
        return None if (seen := self.seen.get()) is None else to_float32(seen)

    def __call__(self, hidden: Array) -> Any:
        """Two tokens carry them through the model's own `forward`."""
        token = self.instead.set(hidden)
        try:
            return self.logits([0, 0])
        finally:
            self.instead.reset(token)
