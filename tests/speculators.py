"""Faults of speculation and sampling, and honest variants, planted in parity's own loop.

Each reaches parity as a user's `generate` does: it shows tokens and cycles, and hides its models.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from plants import stock

from parity_lib import Generation
from parity_lib.engines.drafters import Draft, Lookup, SmallModel
from parity_lib.engines.loop import Loop
from parity_lib.engines.torch_speculation import CachedRows
from parity_lib.sampling import distribution, draw

DEPTH = 4


class Speculator:
    def __init__(self, loop):
        self.loop = loop

    def generate(self, prompts, sampling):
        generations = self.loop.generate(prompts, replace(sampling, depth=DEPTH))
        return [Generation(each.tokens, cycles=each.cycles) for each in generations]


def build(kind, target, drafter, width):
    """A loop of this kind, from two makers of rows. With no drafter it looks up its drafts."""
    if drafter is None:
        return kind(target, lambda starts: Lookup(width))
    return kind(target, lambda starts: SmallModel(drafter(starts), starts, width))


def candidate(kind, draft=None):
    def load(model, dtype):
        target = stock(model, dtype)
        drafter = draft and partial(CachedRows, stock(draft, dtype))
        return Speculator(build(kind, partial(CachedRows, target), drafter, target.config.vocab_size))

    load.__name__ = kind.__name__
    return load


class NoRewind(Loop):
    def rewind(self, target, rejected, branches):
        pass


class NoRewindPast64(Loop):
    def rewind(self, target, rejected, branches):
        target.rewind([count * (len(branch.tokens) <= 64) for count, branch in zip(rejected, branches, strict=True)])


class FirstDraftUnchecked(Loop):
    def accepts(self, index, p, q, rng):
        return index == 0 or super().accepts(index, p, q, rng)


class StopInsideBlockIgnored(Loop):
    def cut(self, block, sampling):
        return block


class PrefillsAndIgnoresAStop(StopInsideBlockIgnored):
    """Its first token is never drafted, and counts as a cycle."""

    def advance(self, branch, draft, logits, sampling, rng):
        if branch.tokens:
            return super().advance(branch, draft, logits, sampling, rng)
        return len(draft.tokens) + super().advance(branch, Draft(), logits[:1], sampling, rng)


def listing_only_drafts(kind):
    """Its cycles leave out the passes in which nothing was drafted."""

    def generate(self, prompts, sampling):
        found = kind.generate(self, prompts, sampling)
        return [replace(each, cycles=[cycle for cycle in each.cycles if cycle[0]]) for each in found]

    return type(kind.__name__, (kind,), {"generate": generate})


class RowsRewoundAlike(Loop):
    """Every row of a batch takes back as much as the first."""

    def rewind(self, target, rejected, branches):
        target.rewind([min(rejected[0], count) for count in rejected])


class ResampleFromTarget(Loop):
    def residual(self, p, q):
        return p


class RatioFromRawLogits(Loop):
    """Drafts come from the drafter's top 10, and the ratio takes them for draws from its whole distribution."""

    def generate(self, prompts, sampling):
        def narrowed(starts):
            drafter = self.drafter(starts)
            drafter.choose = lambda q, rng: draw(q * (q >= np.partition(q, -10)[-10]), rng)
            return drafter

        return Loop(self.target, narrowed).generate(prompts, sampling)


def misreading(name, change):
    """A loop that follows other settings than those it is given."""
    return type(name, (Loop,), {"generate": lambda self, prompts, asked: Loop.generate(self, prompts, change(asked))})


Colder = misreading("Colder", lambda sampling: replace(sampling, temperature=0.9 * sampling.temperature))
OtherOrder = misreading("OtherOrder", lambda sampling: replace(sampling, order=sampling.order[::-1]))
OneMoreInTopK = misreading("OneMoreInTopK", lambda sampling: replace(sampling, top_k=sampling.top_k + 1))
OneLessInTopK = misreading("OneLessInTopK", lambda sampling: replace(sampling, top_k=sampling.top_k - 1))
HiddenTopK = misreading("HiddenTopK", lambda sampling: replace(sampling, top_k=50))
FixedSeed = misreading("FixedSeed", lambda sampling: replace(sampling, seed=0))


class AcceptsOnAMatch(Loop):
    """Honest: a draft is accepted when it equals a fresh sample of the target."""

    def verify(self, draft, logits, sampling, rng):
        block = []
        for token, row in zip([*draft.tokens, None], logits, strict=True):
            block.append(draw(distribution(row, sampling), rng))
            if block[-1] != token:
                break
        return block


class SeedsEachRow(Loop):
    """Honest: every row of a call starts from the same seed."""

    def generate(self, prompts, sampling):
        return [Loop.generate(self, [prompt], sampling)[0] for prompt in prompts]
