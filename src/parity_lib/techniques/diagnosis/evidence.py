"""What is kept of the search for a cause."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from parity_lib.common.precision import Precision
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.slots import Slot, stored_under
from parity_lib.runtime.weights.diffs import TensorDiff, Value
from parity_lib.techniques.blocks.evidence import Blocks, Constant

TENSORS = "its own tensors"
"""In place of a suspect's name: the reference was given those of the candidate's tensors that differ.

The change's value may say in which way."""


class Change(BaseModel):
    """A suspect, as it was applied to the reference."""

    model_config = ConfigDict(frozen=True)

    suspect: str
    claim: str = ""
    """What follows "The candidate". It may hold {value} and {own}."""
    value: Value = None
    own: Value = None
    layer: int | None = None
    within: float | None = None
    """For a fitted value: its uncertainty, as a share of it."""


class SuspectTrial(BaseModel):
    """The **signature** of some changes is what they do to the reference's outputs.

    Each array has a weighted mean for each position.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    changes: list[Change]
    size: np.ndarray
    """Of the signature, squared."""
    along: np.ndarray
    """Of the signature times the candidate's error."""
    left: np.ndarray
    """Of the error less the signature, squared."""
    control: np.ndarray | None = None
    """Of the signature times the stock path's error, where that is known."""
    either_way: bool = False
    """Its value is one small step from the reference's, and stands for any number of steps up or down."""


class Lineup(BaseModel):
    """Suspects that were tried on the same positions."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    precision: Precision
    cases: list[str]
    stretches: np.ndarray
    """For each position, the number of its stretch: some neighbours in one case, which count as one observation."""
    error: np.ndarray
    """The candidate's, squared and weighted."""
    floor: np.ndarray
    trials: list[SuspectTrial]

    @property
    def positions(self) -> int:
        return len(self.floor)


class Activation(BaseModel):
    """A place inside a stage where the two sides were compared."""

    stage: int
    module: str
    entering: bool
    """Whether it is the module's input, and so the work of the module around it."""
    ratio: float


class Location(BaseModel):
    """Each stage of the candidate beside the same stage of the reference, both given the same input."""

    model_config = ConfigDict(populate_by_name=True, arbitrary_types_allowed=True)

    precision: Precision
    case: str
    layers: int
    """Stage 0 is the embeddings, and the layers follow. A stage after them is the head."""
    ratios: np.ndarray
    """`[stage, position]`: the error as a multiple of that stage's own floor."""
    skipped: list[int] = []
    """The layers that the candidate was not seen to run."""
    trimmed: float = 0.0
    """The share of the positions at which rounding may have changed a router's choice."""
    failing: list[int] | None = None
    """The stages with a block that stands out. Where this is not stated, their ratios say so."""
    hooks: list[Activation] = stored_under("taps", default=[])
    """Those over the limit, in the order in which they ran."""


class SecondLook(BaseModel):
    """The blocks of the few cases that left a pass in doubt."""

    precision: Precision
    pass_id: str
    items: list[int]
    blocks: Blocks


class Diagnosis(BaseModel):
    detection: Lineup | None = None
    """The search for a fault under the limit."""
    second_looks: list[SecondLook] = []
    searched: bool = False
    """Whether a cause was looked for."""
    settings: dict[str, tuple[Value, Value]] = {}
    """The reference's and the candidate's, for each loaded setting in which they differ."""
    tensors: list[TensorDiff] = []
    """Those that differ by more than rounding or quantization."""
    constants: list[Constant] = []
    location: Location | None = None
    screening: Lineup | None = None
    """Each suspect at its best value, on the few positions that show the fault most cheaply."""
    confirmation: Lineup | None = None
    """The best of them again, on more cases."""
    notes: list[str] = []
    seconds: float = 0.0


def pooled(ratios: np.ndarray, trimmed: float) -> np.ndarray:
    """The root mean square over the last axis, less this share of the largest."""
    kept = ratios.shape[-1] - int(np.ceil(trimmed * (ratios.shape[-1] - 1)))
    return np.sqrt(np.square(np.sort(ratios.astype(float), axis=-1)[..., :kept]).mean(axis=-1))


DIAGNOSIS = Slot[Diagnosis | None]("diagnosis", Diagnosis | None)


def detection_of(evidence: Evidence) -> Lineup | None:
    diagnosis = DIAGNOSIS.of(evidence)
    return diagnosis.detection if diagnosis else None
