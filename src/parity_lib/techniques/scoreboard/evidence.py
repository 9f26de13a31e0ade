"""What is kept of each planted fault and honest difference."""

from typing import Any

from pydantic import BaseModel

from parity_lib.common.precision import Precision
from parity_lib.common.wording import count
from parity_lib.core.slots import Slot
from parity_lib.core.verdicts import Check, Verdict, worst
from parity_lib.faults.registry import Kind


class Judged(BaseModel):
    """What `judge` said of a plant's evidence."""

    checks: list[Check]
    growth: list[tuple[int, Verdict]]
    """The tokens that the candidate ran and the verdict, for the first case, the first 2, 4, 8 and so on, and all."""
    signature: float | None = None
    """The largest share of its squared error that one suspect accounts for. They are tried on all cases only."""

    @property
    def verdict(self) -> Verdict:
        return worst(check.verdict for check in self.checks)

    @property
    def deciding(self) -> Check:
        return next(check for check in self.checks if check.verdict == self.verdict)

    @property
    def tokens(self) -> int | None:
        """The fewest that gave the final verdict, with no other verdict on any more."""
        settled = None
        for tokens, verdict in reversed(self.growth):
            if verdict != self.verdict:
                break
            settled = tokens
        return settled


class Margin(BaseModel):
    """How a plant's slices stand to the limit at one precision. All are multiples of the floor."""

    ratio: float
    """The logit error over all positions, in the worst pass."""
    shown: float
    """The largest lower bound. Any limit under it calls the plant `different`."""
    needs: float
    """Any limit over this lets every slice pass."""


class PeerFigures(BaseModel):
    """What other tools' rules read from the raw logits of a forward pass."""

    finite: bool
    beyond_tolerance: int
    """How many logits are over both an absolute and a relative 1e-5 from the stock path's."""
    other_top: int
    """At how many positions the likeliest token is not the stock path's."""
    wide_forks: int
    """In how many cases, at the first such position, one side's token is not in the other's top 5."""
    nmse: float
    """The squared error over the squared logits at a case's last position, in the worst case."""
    pearson: float
    close_to_stock: bool
    """Within an absolute and a relative 1e-4 of the stock path."""
    largest: tuple[float, float]
    """The largest error from float64, of the candidate and of the stock path."""
    rmse: tuple[float, float]


class Outcome(BaseModel):
    """One plant, run as a candidate."""

    name: str
    kind: Kind
    about: str = ""
    expected: Verdict
    """`equivalent` for an honest difference, and `inconclusive` for a fast path that never runs."""
    parameters: dict[str, Any] = {}
    """Those that it needs, in place of the report's."""
    unfit: str | None = None
    """Why it was not planted: the model has no such part."""
    error: str | None = None
    effect: str | None = None
    """How its outputs differ from its control's, which is the same candidate without the plant."""
    control: Verdict | None = None
    judged: Judged | None = None
    alone: Judged | None = None
    """Without the float32 run, as for a candidate that has none."""
    sealed: Judged | None = None
    sealed_alone: Judged | None = None
    """These two are the same without its blocks, as for a server or a recording."""
    margins: dict[Precision, Margin] = {}
    peers: dict[Precision, PeerFigures] = {}
    """At each precision at which it took effect."""

    @property
    def honest(self) -> bool:
        return self.expected == "equivalent"

    def __repr__(self) -> str:
        said = self.judged.verdict if self.judged else self.unfit or self.error
        return f"{self.name}: {said}"


class Scoreboard(BaseModel):
    outcomes: list[Outcome]
    decoded: bool
    """Whether the honest differences were decoded as well as scored."""

    @property
    def planted(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.unfit is None]

    def __repr__(self) -> str:
        honest = sum(outcome.honest for outcome in self.planted)
        return f"Evidence for {count(len(self.planted) - honest, 'fault')} and {count(honest, 'honest difference')}"


SCOREBOARD = Slot[Scoreboard | None]("scoreboard", Scoreboard | None)
