"""What an engine's `generate` takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of 0 is greedy; `top_k=0` and `top_p=1` filter nothing."""

    max_tokens: int = 16
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: tuple[int, ...] = ()
    order: tuple[str, ...] = ("temperature", "top_k", "top_p")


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
