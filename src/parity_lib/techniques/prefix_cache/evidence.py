"""What is kept about reused state: each request that was served, and the fingerprints of the state that it left."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.fingerprints import fingerprint_array
from parity_lib.common.precision import Precision
from parity_lib.core.evidence.trace import BUCKETS, fixed_signs
from parity_lib.core.passes import PassSpec
from parity_lib.core.slots import Slot

Place = tuple[int, ...]
"""A layer, and the way to an entry within it. The final logits are at `()`."""


class Print(BaseModel):
    shape: list[NonNegativeInt]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class State(BaseModel):
    """A cache, and the logits that follow the last token in it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    ids: list[NonNegativeInt]
    logits: Print | None
    states: list[Any] | None
    """For each layer, its arrays as `Print` spells them, nested as the engine nests them. None is an absent entry."""
    values: np.ndarray | None = None
    """A row for each of `arrays`: its norm, and then its sketch."""

    @field_validator("states")
    @classmethod
    def _all_prints(cls, states: list[Any] | None) -> list[Any] | None:
        for place, entry in _leaves(states or [], ()):
            try:
                if entry is not None:
                    Print.model_validate(entry)
            except ValueError:
                raise ValueError(f"{name_of(place)} is neither null nor a shape with a SHA-256 of 64 digits") from None
        return states

    @property
    def entries(self) -> dict[Place, Print | None]:
        """In the order in which the model computes them, so the logits come last."""
        leaves = {place: entry and Print(**entry) for place, entry in _leaves(self.states or [], ())}
        return leaves | ({(): self.logits} if self.logits else {})

    @property
    def arrays(self) -> list[Place]:
        return [place for place, entry in self.entries.items() if entry]


class Request(BaseModel):
    """What goes with the item of the same number."""

    number: int
    cached: int | None
    """The prompt tokens that the candidate says it did not compute again."""
    reused: int | None = None
    """How many of those did not go into its model. None where the model's calls could not be seen."""
    seen: int
    """The most tokens that its prompt shares with the start of an earlier prompt and its answer."""
    seconds: float
    temperature: float | None = None
    """For a request that gets a receipt."""
    twin: int | None = None
    """The warm request that this one repeats, recomputed or from disk."""
    state: State | None = None


class Receipt(BaseModel):
    temperature: float
    warm: bool
    tokens: list[int]
    state: State
    cached_tokens: int | None = None
    seconds: float | None = None


class Receipts(BaseModel):
    """At one precision: a cold and a warm receipt for each temperature, in turn."""

    precision: Precision | None = None
    receipts: list[Receipt]


class Baseline(BaseModel):
    """A file of receipts."""

    name: str = ""
    environment: dict[str, str] = {}
    sets: list[Receipts]

    def at(self, precision: Precision, first: bool) -> list[Receipt]:
        """Receipts that state no precision are taken to be at the dtype that was asked for."""
        fitting = (each for each in self.sets if each.precision == precision or (first and each.precision is None))
        return next((each.receipts for each in fitting), [])


class Reuse(BaseModel):
    """One run's requests."""

    requests: list[Request]
    unseen_hit: bool = False
    """It claimed to reuse most of a random prompt."""
    failures: list[str] = []
    """What it raised, where it gave no answer."""
    saves: bool = False
    switched: bool = False
    """Other weights were loaded in between, and gave other answers."""
    replays: list[State] = []
    """Its state after the tokens of each pinned receipt, where it sampled other ones itself."""
    floor: dict[int, float] = {}
    """What rounding costs the reference in the worst array of each layer, relative to its norm. -1 is the logits."""


def _leaves(tree: list[Any], above: Place) -> Iterator[tuple[Place, Any]]:
    for index, entry in enumerate(tree):
        yield from _leaves(entry, (*above, index)) if isinstance(entry, list) else [((*above, index), entry)]


def layer_of(place: Place) -> int:
    return place[0] if place else -1


def name_of(place: Place) -> str:
    if not place:
        return "the final logits"
    return f"layer {place[0]}" + (f", array {'.'.join(map(str, place[1:]))}" if place[1:] else "")


def take_state(ids: list[int], logits: Any, layers: list[Any] | None) -> State:
    """`layers` holds arrays of any framework, in nested lists. The logits are hashed as `[1, vocab]`."""
    rows = []

    def printed(entry: Any) -> Any:
        if entry is None or isinstance(entry, list):
            return entry and [printed(part) for part in entry]
        rows.append(sketch(values := to_float32(entry)))
        return fingerprint_array(values)

    states, last = printed(layers), None
    if logits is not None:
        row = to_float32(logits).reshape(1, -1)
        last, finite = Print(**fingerprint_array(row)), ~np.isneginf(row)
        rows.append(sketch(np.where(finite, row - row[finite].mean(dtype=np.float64), 0.0)))
    return State(ids=ids, logits=last, states=states, values=np.array(rows) if rows else None)


def sketch(values: Array) -> Array:
    """The norm, and signed sums that every element is in. Two sketches are about as far apart as their arrays."""
    flat = values.astype(np.float64).reshape(-1)
    with np.errstate(invalid="ignore"):
        sums = np.bincount(np.arange(len(flat)) % BUCKETS, flat * fixed_signs(len(flat)), BUCKETS)
        return np.array([np.sqrt(np.square(flat).sum()), *sums])


def distances(expected: State, found: State) -> dict[Place, float]:
    """For two states of one layout, each array's error relative to its norm. Empty if one has hashes only."""
    if expected.values is None or found.values is None:
        return {}
    with np.errstate(invalid="ignore"):
        norms = np.maximum(np.maximum(expected.values[:, 0], found.values[:, 0]), np.finfo(np.float32).tiny)
        errors = np.linalg.norm(found.values[:, 1:] - expected.values[:, 1:], axis=1) / norms
    return dict(zip(expected.arrays, np.nan_to_num(errors, nan=np.inf).tolist(), strict=True))


REUSE = Slot[Reuse | None]("reuse", Reuse | None)
BASELINE = Slot[Baseline | None]("baseline", Baseline | None)

WARM = PassSpec(
    id="warm",
    name="warm requests",
    kind="greedy",
    unit="request",
    bitwise_against="its own recomputation",
    without_bits="not every warm request could be recomputed; give the candidate forget(), to empty its store",
)
COLD = PassSpec(id="cold", name="cold requests", kind="greedy", role="probe", unit="request")
SEEDED = PassSpec(id="seeded", name="seeded sampling", kind="sampled", role="probe", locates=False, unit="request")
RESTORED = PassSpec(id="restored", name="restored from disk", kind="greedy", role="probe", unit="request")
SWITCHED = PassSpec(id="switched", name="after other weights", kind="greedy", role="probe", unit="request")
REUSING = (WARM, COLD, SEEDED, RESTORED, SWITCHED)
REUSING_IDS = {spec.id for spec in REUSING}
SPLIT = "split at "
"""A request's kind is this and a number, if it goes on from exactly so many stored tokens."""


def split_of(request: str) -> int | None:
    return int(request.removeprefix(SPLIT)) if request.startswith(SPLIT) else None
