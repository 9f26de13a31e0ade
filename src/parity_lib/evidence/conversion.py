"""What is kept of a converted checkpoint: its tensors beside the source's, and its reload."""

from typing import Literal

from pydantic import BaseModel

Role = Literal["text", "mtp", "media", "buffer"]
"""Media: of a vision or audio tower. Buffer: computed from the config, so that a loader needs no copy of it."""
Fate = Literal[
    "same", "widened", "tied", "rounded", "quantized", "rearranged", "unmatched",
    "shifted", "scaled", "changed", "missing", "extra",
]  # fmt: skip
LOSSLESS: tuple[Fate, ...] = ("same", "widened", "tied", "rearranged")


class TensorFate(BaseModel):
    """What became of one tensor."""

    name: str
    """The source's name for it, if the source has it."""
    role: Role = "text"
    fate: Fate
    """Widened: equal values in another format. Tied: a head that one side stores, and that equals the embeddings.
    Rearranged: the same values in another shape, order or grouping. Unmatched: under names that could not be paired."""
    detail: str = ""
    """Completes "the tensor ...", as in "is 1 higher throughout"."""
    size: int
    formats: tuple[str | None, str | None]
    """In the source and in the other checkpoint."""
    distance: float | None = None
    """The norm of the change, as a share of the source's norm."""
    amount: float | None = None
    """The offset if it is shifted, the factor if it is scaled, and the share of its values that differ if changed."""


class Conversion(BaseModel):
    pass
