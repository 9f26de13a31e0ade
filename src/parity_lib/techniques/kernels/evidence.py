"""What is kept about a fast path's kernels: that they ran, how each fares alone, and whether rows are independent."""

from pydantic import BaseModel

from parity_lib.common.precision import Precision
from parity_lib.core.slots import Slot


class KernelUse(BaseModel):
    """What ran during one run of a candidate."""

    calls: dict[str, dict[str, int]]
    """For each pass over the workload, the calls of each kernel."""
    left_in_torch: dict[str, list[str]] = {}
    """The modules that still do arithmetic in torch, with the operations."""


class ShapeTrial(BaseModel):
    """A kernel on random inputs of one shape, against float64."""

    shape: list[int]
    misshapen: str | None = None
    """What it returned, where that was not of the reference's shape. Nothing else is measured then."""
    rms: float = 0.0
    rms_floor: float = 1.0
    peak: float = 0.0
    peak_floor: float = 1.0
    not_finite: int = 0
    """Outputs that still hold the poison, or caught it from beyond the end of an input."""
    overran: bool = False
    """It wrote beyond the end of a tensor."""
    swallowed: int = 0
    """With a NaN among the inputs, the outputs that are finite and should be NaN."""
    spread: int = 0
    """And those that are NaN and should be finite."""


class KernelTrial(BaseModel):
    name: str
    precision: Precision
    shapes: list[ShapeTrial]


class Invariance(BaseModel):
    """Rows of logits that were computed in another way, against the same rows from one pass over their case alone."""

    precision: Precision
    way: str
    rows: int
    unequal: int
    largest: float
    """The largest difference of a logit."""
    typical: float
    """The median over a case's rows of the mean squared difference of the centred logits, in the worst case."""
    worst: float = 0.0
    """The same for the worst row."""
    not_finite: int = 0
    """Rows with a NaN or an infinity that only one of the two ways has."""


KERNEL_USE = Slot[KernelUse | None]("kernels", KernelUse | None)
TRIALS = Slot[list[KernelTrial]]("trials", list[KernelTrial], list)
INVARIANCE = Slot[list[Invariance]]("invariance", list[Invariance], list)
OF_KERNEL = Slot[bool]("of_kernel", bool, bool)
"""On a timing of one kernel against torch's own operation."""
CALLS_IN_PASS = Slot[int]("kernel_calls", int, int)
"""Of an added pass, which is made after the run's own count is closed."""
