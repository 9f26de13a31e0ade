"""What the speculative loop needs of a model: sequences that grow by blocks of tokens, and can be taken back."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.runtime.logits import all_logits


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
