"""What an engine's `generate` takes and returns, and the distribution that it is asked to draw from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array

ORDER = ("temperature", "top_k", "top_p")
PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0} | PENALTIES
"""The value at which each setting does nothing."""
PER_ROW = "per_row_sampling"
FEATURES = frozenset({*PENALTIES, "min_p", PER_ROW})
"""What an engine is asked for only if it says that it has it."""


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
    repetition_penalty: float = 1.0
    """A token of the prompt or the answer has its logit divided by this, or multiplied if the logit is negative."""
    frequency_penalty: float = 0.0
    """Taken from a token's logit once for each time that it is in the answer."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that is in the answer."""
    min_p: float = 0.0
    """Drops the tokens that have less than this share of the likeliest one's probability."""

    @property
    def active(self) -> set[str]:
        """The filters and penalties that are on."""
        return {name for name, value in NEUTRAL.items() if getattr(self, name) != value}

    @property
    def steps(self) -> list[str]:
        """`order`, with min-p right after the temperature unless it has a place there."""
        after = self.order.index("temperature") + 1
        return list(self.order if "min_p" in self.order else (*self.order[:after], "min_p", *self.order[after:]))


Samplings = Sampling | Sequence[Sampling]
"""One for all the prompts of a call, or one for each."""


def each_row(sampling: Samplings, rows: int) -> list[Sampling]:
    return [sampling] * rows if isinstance(sampling, Sampling) else list(sampling)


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


def penalized(logits: Array, sampling: Sampling, prompt: Sequence[int], answer: Sequence[int]) -> Array:
    """One row of logits after the penalties, which come before the temperature and the filters."""
    if not sampling.active & PENALTIES.keys():
        return logits
    scores, seen = np.array(logits, np.float64), np.unique(np.array([*prompt, *answer], int))
    scores[seen] *= np.where(scores[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    tokens, times = np.unique(np.array(answer, int), return_counts=True)
    scores[tokens] -= times * sampling.frequency_penalty + sampling.presence_penalty
    return scores


def distribution(logits: Array, sampling: Sampling) -> Array:
    """The probabilities that one row of logits is sampled with. Greedy decoding puts them all on one token."""
    scores = np.array(logits, np.float64)
    if sampling.temperature == 0 or not np.isfinite(scores.max()):
        return (np.arange(len(scores)) == scores.argmax()).astype(np.float64)
    for step in sampling.steps:
        if step == "temperature":
            scores /= sampling.temperature
        elif step == "top_k" and 0 < sampling.top_k < len(scores):
            scores[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = -np.inf
        elif step == "min_p" and sampling.min_p:
            scores[scores < scores.max() + np.log(sampling.min_p)] = -np.inf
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
