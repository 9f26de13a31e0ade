"""What is kept of a converted checkpoint: its tensors beside the source's, and its reload."""

from typing import Any

from pydantic import BaseModel

from parity_lib.core.slots import Slot
from parity_lib.runtime.weights.diffs import TensorDiff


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
    tensors: list[TensorDiff]
    spelling: Spelling | None = None
    """Of a GGUF file, the chat template alone: only its server can run its tokenizer."""
    settings: dict[str, tuple[Any, Any]] = {}
    """The source's and its own, for those that differ."""
    failure: str | None = None
    """Why the runtime could not run it, where its tensors are at fault."""
    reload: Reload | None = None

    @property
    def mtp(self) -> list[TensorDiff]:
        """The source's MTP tensors."""
        return [each for each in self.tensors if each.role == "mtp" and each.formats[0] is not None]

    def __repr__(self) -> str:
        known = sum(each.formats[0] is not None for each in self.tensors)
        head = f"{len(self.mtp)} of them are its MTP head's" if self.mtp else "it has no MTP head"
        return f"The source's {known:,} tensors were compared; {head}"


CONVERSION = Slot[Conversion | None]("conversion", Conversion | None)
