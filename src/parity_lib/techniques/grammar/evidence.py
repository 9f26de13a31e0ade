"""What is kept of a logits processor under a grammar: every call beside a fresh replay, and every output."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from parity_lib.core.slots import Slot
from parity_lib.techniques.grammar.grammars import Grammar

Scenario = Literal[
    "alone", "batch", "speculation", "random walks", "prompt ending", "rollback", "reuse", "mixed rows", "padding"
]
DECODED: tuple[Scenario, ...] = ("alone", "batch", "speculation")
"""The trials in which the model decodes. The others are synthetic tests: scripted calls, with random logits."""
OPTIONAL: dict[str, tuple[Scenario, ...]] = {
    "batch": ("batch", "mixed rows"),
    "padding": ("padding",),
    "reuse": ("reuse",),
    "rollback": ("speculation", "rollback"),
}
"""What `skip` can name, and the trials that each name drops."""


class Calls(BaseModel):
    """One entry for each call at which the grammar says what may follow; none past a stop token, for one."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    step: np.ndarray
    """How many tokens of output the call was given."""
    opened: np.ndarray
    """How many forbidden tokens it left open."""
    closed: np.ndarray
    """How many allowed tokens it closed."""
    change: np.ndarray
    """The largest change to an open logit."""
    drift: np.ndarray
    """The spread of those changes, in units of the logits' rounding. A constant added to all has none."""


class Mismatch(BaseModel):
    """The first call of a track whose allowed set was wrong."""

    step: int
    after: str
    opened: list[str]
    closed: list[str]
    """A few tokens of each kind."""
    cause: str | None = None
    """A fault which, applied to the replay, gives that very set."""


class Step(BaseModel):
    """One token that the model emitted under the processor."""

    token: int
    piece: str
    allowed: bool
    """Whether the replay accepts the output up to and with this token."""
    first_choice: str = ""
    """The model's, before the mask."""
    forced: bool = False
    """Whether the processor closed that first choice."""
    best: list[int] = []
    """The likeliest open token, and those that rounding could put first. Empty if the processor was not asked."""
    removed: float = 0.0
    """The model's probability of the tokens that were closed."""


class Ending(BaseModel):
    state: Literal["valid", "invalid", "cut", "unparsed"]
    """Cut: by `max_tokens`. Unparsed: finished, but the independent parser cannot read this grammar."""
    detail: str = ""


class Failure(BaseModel):
    of: Literal["processor", "engine"]
    message: str


class Track(BaseModel):
    """One row of one request."""

    trial: Scenario
    case: int
    grammar: int | None
    """None for a free row."""
    row: int
    calls: Calls
    mismatch: Mismatch | None = None
    failure: Failure | None = None
    unfinite: int = 0
    """Calls at which the model's own logits held NaN or infinity."""
    steps: list[Step] = []
    cycles: list[tuple[int, int]] = []
    ending: Ending | None = None

    @property
    def tokens(self) -> list[int]:
        return [step.token for step in self.steps]

    @property
    def text(self) -> str:
        return "".join(step.piece for step in self.steps)


class UnconstrainedOutput(BaseModel):
    """What the model says with no processor."""

    case: int
    tokens: list[int]
    pieces: list[str]
    accepted: int
    """How many of the tokens, from the first on, the case's grammar accepts."""
    ending: Ending


class Masks(BaseModel):
    engine: str
    grammars: list[Grammar]
    free: list[UnconstrainedOutput]
    tracks: list[Track]
    planned: list[Scenario]
    """Each of these must show calls, for the verdict to pass."""

    def of(self, *trials: Scenario) -> list[Track]:
        return [track for track in self.tracks if track.trial in trials]

    def __repr__(self) -> str:
        calls = sum(len(track.calls.step) for track in self.tracks)
        return f"Evidence for {calls:,} calls of the processor, in {len(self.planned)} trials"


MASKS = Slot[Masks | None]("masks", Masks | None)
