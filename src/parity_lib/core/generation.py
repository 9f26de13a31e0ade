"""What an engine's `generate` takes and returns, and the distribution that it is asked to draw from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array

ORDER = ("temperature", "top_k", "top_p")


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of 0 is greedy; `top_k=0` and `top_p=1` filter nothing."""

    max_tokens: int = 16
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: tuple[int, ...] = ()
    order: tuple[str, ...] = ORDER
    depth: int = 0
    """The most tokens to draft in a cycle of speculative decoding; 0 asks for plain decoding. It may be ignored."""


@dataclass
class Generation:
    """The new tokens for one prompt. The stop token that ended them may be kept or left off."""

    tokens: Sequence[int]
    logprobs: Sequence[float] | None = None
    """For each token, its log-probability under the model, before temperature and filters."""
    cycles: Sequence[tuple[int, int]] | None = None
    """For each cycle of speculative decoding, the tokens drafted and the tokens accepted."""
    cached_tokens: int | None = None
    logits: Any = field(default=None, repr=False)
    """The logits behind each token, `[len(tokens), vocab]`. With them, each step's whole distribution is judged."""
    state: Any = field(default=None, repr=False)
    """For a receipt, the cache that this generation left: a transformers or mlx-lm cache, or each layer's arrays."""
    final_logits: Any = field(default=None, repr=False)
    """The logits that follow the last token in `state`."""


def distribution(logits: Array, sampling: Sampling) -> Array:
    """The probabilities that one row of logits is sampled with. Greedy decoding puts them all on one token."""
    scores = np.array(logits, np.float64)
    if sampling.temperature == 0 or not np.isfinite(scores.max()):
        return (np.arange(len(scores)) == scores.argmax()).astype(np.float64)
    for step in sampling.order:
        if step == "temperature":
            scores /= sampling.temperature
        elif step == "top_k" and 0 < sampling.top_k < len(scores):
            scores[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = -np.inf
        elif step == "top_p" and sampling.top_p < 1:
            ranked = np.sort(scores)[::-1]
            last = int(np.searchsorted(softmax(ranked).cumsum(), sampling.top_p))
            scores[scores < ranked[min(last, len(ranked) - 1)]] = -np.inf
    return softmax(scores)


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def draw(weights: Array, rng: np.random.Generator) -> int:
    """A token, with a chance in proportion to its weight."""
    total = weights.cumsum()
    return int(np.searchsorted(total, rng.random() * total[-1], side="right"))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
