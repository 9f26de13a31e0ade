"""The logits of a long case a block of rows at a time, from one pass through the layers."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_body_output = ContextVar[list[Any] | None]("the body's output", default=None)
"""Cases that walk through the layers together each have their own."""


def logit_blocks(model: Any, logits: Any, ids: list[int], rows: int) -> Iterator[Any]:
    """The model's own `forward` makes each block, so whatever it does after its head, such as a soft cap, is done."""
    body = model.base_model
    if body is not model and "forward" not in vars(body):
        body.forward = partial(_once, body.forward)
    kept: list[Any] = []
    for places in torch.arange(len(ids), device=model.device).split(rows):
        token = _body_output.set(kept)
        try:
            block = logits(ids, logits_to_keep=places)
        finally:
            _body_output.reset(token)
        yield block


def _once(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if (kept := _body_output.get()) is None:
        return forward(*arguments, **options)
    if not kept:
        kept.append(forward(*arguments, **options))
    return kept[0]
