"""Eager attention a few queries at a time, so that its memory does not follow the square of the length."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

EAGER = "eager_attention_forward"
MOST_SCORES = 2**24


@contextmanager
def in_rows(model: Any) -> Iterator[None]:
    """Each of transformers' model files has a function of this name, and looks it up at every call."""
    files = {sys.modules[type(module).__module__] for module in model.modules()}
    with ExitStack() as stack:
        for file in (file for file in files if EAGER in vars(file)):
            stack.enter_context(patch.object(file, EAGER, partial(_attend, getattr(file, EAGER))))
        yield


def _attend(
    eager: Callable[..., Any], module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    """`query` is `[batch, heads, queries, width]`, and the result `[batch, queries, heads, width]`."""
    queries, rows = query.shape[2], max(1, MOST_SCORES // (query.shape[1] * key.shape[2]))
    has_bias = any(torch.is_tensor(each) and each.ndim > 2 for each in options.values())
    if queries <= rows or has_bias:
        return eager(module, query, key, value, attention_mask, **options)
    outputs = []
    for part in (slice(start, start + rows) for start in range(0, queries, rows)):
        by_query = attention_mask is not None and attention_mask.shape[-2] == queries
        mask = attention_mask[..., part, :] if by_query else attention_mask
        outputs.append(eager(module, query[:, :, part], key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1), None
