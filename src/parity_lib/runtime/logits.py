"""Logits from any engine, as one array."""

from collections.abc import Callable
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


def span_logits(runner: Runner, span: ScoringRequest) -> Array:
    if runner.decide is not None:
        return runner.decide(span.batch)[span.row][span.action][None]
    output = runner.forward(span.ids, span.segments)
    logits = to_float32(getattr(output, "logits", output))
    logits = logits.reshape(-1, logits.shape[-1])
    return np.pad(logits, ((0, 0), (0, 1))) if logits.shape[1] == 1 else logits  # a sigmoid implies a logit of 0
