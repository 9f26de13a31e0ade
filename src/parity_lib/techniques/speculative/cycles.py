"""Where the cycles of speculative decoding fall among the tokens of a generation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parity_lib.core.evidence.records import SequenceOutput


@dataclass(frozen=True)
class Cycle:
    start: int
    """The step of its first token."""
    drafted: int
    accepted: int
    rejected: bool
    """A draft was checked and refused. One that came after the end of the generation never was."""
    last: bool


def uncounted(item: SequenceOutput) -> int:
    """How many of its tokens are in no cycle."""
    return max(len(item.tokens) - sum(accepted + 1 for _, accepted in item.cycles), 0) if item.cycles else 0


def has_gaps(items: Sequence[SequenceOutput]) -> bool:
    """Whether the engine leaves out passes that drafted nothing, so that a cycle may lie later than it seems to."""
    return any(uncounted(item) > 1 for item in items)


def prefilled(items: Sequence[SequenceOutput]) -> int:
    """1 for an engine whose first token comes from the prefill and is in no cycle; otherwise 0."""
    return int(any(map(uncounted, items)))


def cycles_of(item: SequenceOutput, start: int) -> Iterator[Cycle]:
    for number, (drafted, accepted) in enumerate(item.cycles or [], 1):
        last = number == len(item.cycles or [])
        rejected = accepted < drafted and not (last and start + accepted >= len(item.targets))
        yield Cycle(start, drafted, accepted, rejected, last)
        start += accepted + 1
