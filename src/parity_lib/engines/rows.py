"""What the speculative loop needs of a model: sequences that grow by blocks of tokens, and can be taken back."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from parity_lib.arrays import Array, to_float32


class Rows(Protocol):
    """Made from the first tokens of each row, which may be none."""

    def feed(self, blocks: list[list[int]]) -> list[Array]:
        """Add a block to each row, in one pass, and return its logits, `[len(block), vocab]`. A block may be empty."""

    def rewind(self, counts: list[int]) -> None:
        """Forget this many of each row's last tokens."""


class Recomputed:
    """For an engine whose cache cannot be rewound row by row, or is hidden: every block scores its whole row again."""

    def __init__(self, logits: Callable[[list[int]], Any], starts: list[list[int]]) -> None:
        self.logits, self.rows = logits, [list(start) for start in starts]

    def feed(self, blocks: list[list[int]]) -> list[Array]:
        self.rows = [row + block for row, block in zip(self.rows, blocks, strict=True)]
        return [
            all_logits(self.logits, row)[-len(block) :].copy() if block else np.empty((0, 0), np.float32)
            for row, block in zip(self.rows, blocks, strict=True)
        ]

    def rewind(self, counts: list[int]) -> None:
        self.rows = [row[: len(row) - count] for row, count in zip(self.rows, counts, strict=True)]


def all_logits(logits: Callable[[list[int]], Any], ids: list[int]) -> Array:
    output = logits(list(ids))
    return to_float32(getattr(output, "logits", output)).reshape(len(ids), -1)


def fit(logits: Array, width: int, vocabulary: int | None = None) -> Array:
    """A drafter's logits at the target's width, with no chance for a token past the first `vocabulary`."""
    kept = logits[..., : min(width, vocabulary or width)]
    return np.pad(kept, [(0, 0)] * (kept.ndim - 1) + [(0, width - kept.shape[-1])], constant_values=-np.inf)
