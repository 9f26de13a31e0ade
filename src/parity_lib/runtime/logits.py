"""Logits from any engine, as one array."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.runtime.runner import Runner


def all_logits(logits: Callable[[list[int]], Any], ids: list[int]) -> Array:
    output = logits(list(ids))
    return to_float32(getattr(output, "logits", output)).reshape(len(ids), -1)


def fit(logits: Array, width: int, vocabulary: int | None = None) -> Array:
    """A drafter's logits at the target's width, with no chance for a token past the first `vocabulary`."""
    kept = logits[..., : min(width, vocabulary or width)]
    return np.pad(kept, [(0, 0)] * (kept.ndim - 1) + [(0, width - kept.shape[-1])], constant_values=-np.inf)


def kept_logits(runner: Runner, span: ScoringRequest, rope_switch: int | None = None) -> Array:
    """The rows that a span keeps. Steps of decoding that came before a switch of RoPE are scored without the rest."""
    rows = span.rows or range(span.start, len(span.ids))
    if span.targets and rope_switch and span.start < rope_switch < len(span.ids):
        early = replace(span, ids=span.ids[:rope_switch], rows=tuple(row for row in rows if row < rope_switch))
        late = replace(span, rows=tuple(rows[len(early.rows) :]))
        return np.concatenate([kept_logits(runner, early), kept_logits(runner, late)])
    if not span.rows:
        return span_logits(runner, span)[span.start :]
    output = runner.some_rows(list(span.ids), rows) if runner.some_rows else runner.forward(span.ids)
    output = getattr(output, "logits", output)
    output = output if hasattr(output, "shape") else to_float32(output)
    output = output.reshape(-1, output.shape[-1])
    if runner.some_rows and len(output) == len(rows):
        return to_float32(output)
    if len(output) != len(span.ids):
        raise MissingRowsError(len(span.ids) - len(output))
    return np.concatenate([to_float32(output[row : row + 1]) for row in rows])


class MissingRowsError(Exception):
    """Its argument is how many."""


def span_logits(runner: Runner, span: ScoringRequest) -> Array:
    if runner.decide is not None:
        return runner.decide(span.batch)[span.row][span.action][None]
    output = runner.forward(span.ids, span.segments)
    logits = to_float32(getattr(output, "logits", output))
    logits = logits.reshape(-1, logits.shape[-1])
    return np.pad(logits, ((0, 0), (0, 1))) if logits.shape[1] == 1 else logits  # a sigmoid implies a logit of 0
