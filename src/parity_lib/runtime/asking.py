"""Calls of `generate` that a pass makes up as it goes, for a loaded engine and for a server alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import SequenceOutput
from parity_lib.core.generation import Sampling

Call = list[SequenceOutput]
"""The requests that go into one batch, each with its `sampling`."""
BATCHES, STOP_IDS = "batches", "stop_ids"
KNOWN_ORDER, KNOWN_PENALTIES = "known_order", "known_penalties"
"""The order of its sampler's steps is known, and its penalties count what `Sampling` says."""


@dataclass
class Asking:
    """What a pass knows of the candidate when it chooses its next call."""

    inputs: Inputs
    greedy: Sampling
    able: frozenset[str]
    """Its features and filters, and whichever it has of the four above."""
    brief: bool = False
    """Whether a run in 16 bits has shown any gross fault already, so that only what shows slight ones is asked."""
    done: Call = field(default_factory=list)
    """The answers so far."""
    last: Call = field(default_factory=list)
    """Those of the last call."""

    def request(self, case: int, kind: str = "", **settings: Any) -> SequenceOutput:
        return SequenceOutput(case=case, request=kind, sampling=replace(self.greedy, **settings))

    def make(self, calls: Iterable[Call], answer: Callable[[Call], Call]) -> Call:
        """`answer` may leave out a request that the candidate cannot be sent."""
        for call in calls:
            first = self.done[-1].key + 1 if self.done else 0
            self.last = answer([item.model_copy(update={"number": number}) for number, item in enumerate(call, first)])
            self.done += self.last
        return self.done
