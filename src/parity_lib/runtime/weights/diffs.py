"""What became of a tensor in another checkpoint or in a loaded model."""

from typing import Literal

from pydantic import BaseModel

from parity_lib.runtime.roles import Role

DiffKind = Literal[
    "same", "widened", "tied", "rounded", "quantized", "rearranged", "unmatched",
    "shifted", "scaled", "changed", "missing", "extra",
]  # fmt: skip


LOSSLESS: tuple[DiffKind, ...] = ("same", "widened", "tied", "rearranged")


FARTHEST_QUANTIZED = 0.75
"""As a share of a tensor's norm."""


FEW = 0.25
"""No quantization, and no change of layout or of convention, alters a smaller share of a tensor's values."""


class TensorDiff(BaseModel):
    """What became of one tensor."""

    name: str
    """The source's name for it, if the source has it."""
    role: Role = "text"
    fate: DiffKind
    """Widened: equal values in another format. Tied: a head that one side stores, and that equals the embeddings.
    Rearranged: the same values in another shape, order or grouping. Unmatched: under names that could not be paired."""
    detail: str = ""
    """Completes "the tensor ...", as in "is 1 higher throughout"."""
    size: int
    dimensions: int
    formats: tuple[str | None, str | None]
    """In the source and in the other checkpoint."""
    distance: float | None = None
    """The norm of the change, as a share of the source's norm."""
    amount: float | None = None
    """The offset if it is shifted, the factor if it is scaled, and the share of its values that differ if changed."""


Value = int | float | str | None
