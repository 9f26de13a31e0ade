"""Speculative decoding on top of any engine: several branches verified in one batch, at a fixed or adaptive depth."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.core.generation import Generation, Sampling, distribution, draw, penalized
from parity_lib.techniques.speculative.drafters import Draft, Drafter
from parity_lib.techniques.speculative.rows import Rows


@dataclass
class Branch:
    prompt: list[int]
    depth: int
    """How many tokens its next cycle may draft."""
    tokens: list[int] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)
    cycles: list[tuple[int, int]] = field(default_factory=list)
    done: bool = False

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens


@dataclass
class Loop:
    """Each cycle drafts some tokens, scores them all in one pass of the target, and keeps those that it accepts."""

    target: Callable[[list[list[int]]], Rows]
    drafter: Callable[[list[list[int]]], Drafter]
    adaptive: bool = False
    """Draft one token deeper after a block that was all accepted, and one less after a rejection."""

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        rng = np.random.default_rng(sampling.seed)
        # A cache holds all but the last token of each branch, so that the next pass has a row to give.
        starts = [prompt[:-1] for prompt in prompts]
        target, drafter = self.target(starts), self.drafter(starts)
        branches = [Branch(list(prompt), sampling.depth) for prompt in prompts]
        while not all(branch.done for branch in branches):
            depths = [0 if b.done else min(b.depth, sampling.max_tokens - len(b.tokens) - 1) for b in branches]
            drafts = drafter.propose([branch.ids for branch in branches], depths, sampling, rng)
            blocks = [[] if b.done else b.ids[-1:] + draft.tokens for b, draft in zip(branches, drafts, strict=True)]
            rejected = [
                0 if branch.done else self.advance(branch, draft, logits, sampling, rng)
                for branch, draft, logits in zip(branches, drafts, target.feed(blocks), strict=True)
            ]
            self.rewind(target, rejected, branches)
        return [Generation(branch.tokens, cycles=branch.cycles, logits=np.stack(branch.logits)) for branch in branches]

    def advance(self, branch: Branch, draft: Draft, logits: Array, sampling: Sampling, rng: np.random.Generator) -> int:
        """Add one cycle's tokens to the branch, and return how many drafts were not accepted."""
        block = self.verify(draft, self.penalize(branch, draft, logits, sampling), sampling, rng)
        drafted, accepted = len(draft.tokens), len(block) - 1
        block = self.cut(block, sampling)
        branch.tokens += block
        branch.logits += list(logits[: len(block)])
        branch.cycles.append((drafted, min(accepted, len(block))))
        branch.done = block[-1] in sampling.stop_ids or len(branch.tokens) >= sampling.max_tokens
        if self.adaptive and drafted:
            branch.depth = int(np.clip(branch.depth + (1 if accepted == drafted else -1), 1, sampling.depth))
        return drafted - accepted

    def penalize(self, branch: Branch, draft: Draft, logits: Array, sampling: Sampling) -> Array:
        """Each row also counts the drafts before it."""
        answers = (branch.tokens + draft.tokens[:index] for index in range(len(logits)))
        return np.stack(
            [penalized(row, sampling, branch.prompt, answer) for row, answer in zip(logits, answers, strict=True)]
        )

    def verify(self, draft: Draft, logits: Array, sampling: Sampling, rng: np.random.Generator) -> list[int]:
        """The accepted drafts, and one token more. `logits` is `[drafts + 1, vocab]`.

        A draft x from q is kept with chance min(1, p(x) / q(x)), which gives x the mass min(p, q). The rest of p is
        max(p - q, 0), so a replacement drawn from that makes the token's distribution exactly p.
        """
        for index, (token, q) in enumerate(zip(draft.tokens, draft.distributions, strict=True)):
            p = distribution(logits[index], sampling)
            if not self.accepts(index, p[token], q[token], rng):
                return [*draft.tokens[:index], draw(self.residual(p, q), rng)]
        return [*draft.tokens, draw(distribution(logits[-1], sampling), rng)]

    def accepts(self, index: int, p: float, q: float, rng: np.random.Generator) -> bool:
        return rng.random() * q < p

    def residual(self, p: Array, q: Array) -> Array:
        rest = np.maximum(p - q, 0.0)
        return rest if rest.any() else p

    def cut(self, block: list[int], sampling: Sampling) -> list[int]:
        """Up to the first stop token."""
        return next((block[: index + 1] for index, token in enumerate(block) if token in sampling.stop_ids), block)

    def rewind(self, target: Rows, rejected: list[int], branches: list[Branch]) -> None:
        target.rewind(rejected)
