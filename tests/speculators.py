"""Speculative loops as candidate functions: those of the catalogue, and odder ones that only the tests need."""

from dataclasses import replace

from plants import stock

from parity_lib.techniques.speculative import faults as speculation
from parity_lib.techniques.speculative.drafters import Draft


def __getattr__(name):
    return getattr(speculation, name)


def candidate(kind, draft=None):
    def load(model, dtype):
        return speculation.Speculator(kind, stock(model, dtype), draft and stock(draft, dtype), tokens_only=True)

    load.__name__ = kind.__name__
    return load


class NoRewindPast64(speculation.NoRewindPast8):
    past = 64


class PrefillsAndIgnoresAStop(speculation.StopInsideBlockIgnored):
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
