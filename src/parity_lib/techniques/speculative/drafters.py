"""Where drafts come from: the text so far, or a smaller model."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.core.generation import Sampling, distribution, draw
from parity_lib.runtime.logits import fit
from parity_lib.techniques.sampling.lookup import followers
from parity_lib.techniques.speculative.rows import Rows


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    distributions: list[Array] = field(default_factory=list)
    """What each token was drawn from."""


class Drafter(Protocol):
    def propose(
        self, rows: list[list[int]], depths: list[int], sampling: Sampling, rng: np.random.Generator
    ) -> list[Draft]:
        """Up to this many tokens to follow each row."""


@dataclass
class Lookup:
    """Prompt lookup: propose what followed the last time that the text ended as it does now."""

    width: int
    vocabulary: int | None = None
    """Only this many tokens, the first by id, may be drafted."""

    def propose(
        self, rows: list[list[int]], depths: list[int], sampling: Sampling, rng: np.random.Generator
    ) -> list[Draft]:
        return [self._draft(row, depth) for row, depth in zip(rows, depths, strict=True)]

    def _draft(self, row: list[int], depth: int) -> Draft:
        start = max(followers(row), default=len(row))
        tokens = list(takewhile(lambda token: token < (self.vocabulary or self.width), row[start : start + depth]))
        return Draft(tokens, [np.eye(1, self.width, token)[0] for token in tokens])


class SmallModel:
    """Decode from a smaller model, under the target's own sampling settings."""

    def __init__(self, model: Rows, starts: list[list[int]], width: int, vocabulary: int | None = None) -> None:
        self.model, self.width, self.vocabulary = model, width, vocabulary
        self.cached = [list(start) for start in starts]

    def propose(
        self, rows: list[list[int]], depths: list[int], sampling: Sampling, rng: np.random.Generator
    ) -> list[Draft]:
        drafts = [Draft() for _ in rows]
        self._forget_rejected(rows)
        for step in range(max(depths)):
            blocks = [
                (row + draft.tokens)[len(cached) :] if step < depth else []
                for row, draft, cached, depth in zip(rows, drafts, self.cached, depths, strict=True)
            ]
            for draft, cached, block, logits in zip(drafts, self.cached, blocks, self.model.feed(blocks), strict=True):
                if block:
                    cached += block
                    draft.distributions.append(distribution(fit(logits[-1], self.width, self.vocabulary), sampling))
                    draft.tokens.append(self.choose(draft.distributions[-1], rng))
        return drafts

    def choose(self, q: Array, rng: np.random.Generator) -> int:
        return draw(q, rng)

    def _forget_rejected(self, rows: list[list[int]]) -> None:
        """A row has gained accepted drafts and then one token, so the cache is right up to that token."""
        self.model.rewind([len(cached[len(row) - 1 :]) for cached, row in zip(self.cached, rows, strict=True)])
        self.cached = [cached[: len(row) - 1] for cached, row in zip(self.cached, rows, strict=True)]
