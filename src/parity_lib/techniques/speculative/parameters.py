"""The parameters of speculative decoding."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from parity_lib.core.fields import Count, Text, one_of
from parity_lib.core.settings import Settings

DRAFTS = ("lookup", "mtp")


class SpeculativeParameters(Settings):
    draft: Text | None = None
    depth: Count = 4
    loop: Annotated[Literal["auto", "parity"], one_of("auto", "parity")] = "auto"
    adaptive: bool = False
    draft_vocabulary: Count | None = None
    speculative: bool = False

    @property
    def speculates(self) -> bool:
        return self.draft is not None or self.speculative

    @model_validator(mode="after")
    def _has_a_drafter(self) -> Self:
        needs_loop = self.loop == "parity" or self.adaptive or self.draft_vocabulary is not None
        if needs_loop and self.draft in (None, "mtp"):
            raise ValueError(
                '"loop", "adaptive" and "draft_vocabulary" choose parity\'s own loop; set draft to lookup or to a model'
            )
        return self
