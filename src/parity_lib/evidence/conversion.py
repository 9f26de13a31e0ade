"""What is kept of a converted checkpoint: its tensors beside the source's, and its reload."""

from typing import Any, Literal

from pydantic import BaseModel

Role = Literal["text", "mtp", "media", "buffer"]
"""Media: of a vision or audio tower. Buffer: computed from the config, so that a loader needs no copy of it."""
Fate = Literal[
    "same", "widened", "tied", "rounded", "quantized", "rearranged", "unmatched",
    "shifted", "scaled", "changed", "missing", "extra",
]  # fmt: skip
LOSSLESS: tuple[Fate, ...] = ("same", "widened", "tied", "rearranged")
FARTHEST_QUANTIZED = 0.75
"""As a share of a tensor's norm."""
FEW = 0.25
"""No quantization, and no change of layout or of convention, alters a smaller share of a tensor's values."""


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
    dimensions: int
    formats: tuple[str | None, str | None]
    """In the source and in the other checkpoint."""
    distance: float | None = None
    """The norm of the change, as a share of the source's norm."""
    amount: float | None = None
    """The offset if it is shifted, the factor if it is scaled, and the share of its values that differ if changed."""


class Misread(BaseModel):
    """A trial text that the two checkpoints turn into different tokens."""

    text: str
    by: str
    at: int
    expected: list[int]
    found: list[int]
    as_loaded: bool = False
    """Its tokenizer.json is the very tokenizer that transformers builds from the source, which the reference runs."""


class Spelling(BaseModel):
    tried: int
    misread: list[Misread]


class Reload(BaseModel):
    """The same work, done by two processes that each loaded the folder."""

    first: dict[str, str]
    """For each piece of work, the fingerprint of its tokens and numbers."""
    second: dict[str, str]
    tokens: int
    """The positions whose numbers those fingerprints hold."""

    @property
    def unequal(self) -> list[str]:
        return [name for name in self.first | self.second if self.first.get(name) != self.second.get(name)]

    def __repr__(self) -> str:
        return f"{'Other' if self.unequal else 'The same'} bits the second time, over {self.tokens:,} positions"


class Conversion(BaseModel):
    runtime: str
    build: dict[str, str]
    files: dict[str, str]
    """The digest of each."""
    tensors: list[TensorFate]
    spelling: Spelling | None = None
    """Of a GGUF file, the chat template alone: only its server can run its tokenizer."""
    settings: dict[str, tuple[Any, Any]] = {}
    """The source's and its own, for those that differ."""
    failure: str | None = None
    """Why the runtime could not run it, where its tensors are at fault."""
    reload: Reload | None = None

    @property
    def mtp(self) -> list[TensorFate]:
        """The source's MTP tensors."""
        return [each for each in self.tensors if each.role == "mtp" and each.formats[0] is not None]

    def __repr__(self) -> str:
        known = sum(each.formats[0] is not None for each in self.tensors)
        head = f"{len(self.mtp)} of them are its MTP head's" if self.mtp else "it has no MTP head"
        return f"The source's {known:,} tensors were compared; {head}"
