"""The parameters of a cache."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from parity_lib.core.fields import Count, Temperature, Text, as_list
from parity_lib.core.plugins import parse_engine
from parity_lib.techniques.sampling.parameters import SamplingParameters
from parity_lib.techniques.speculative.parameters import SpeculativeParameters


class CacheParameters(SamplingParameters, SpeculativeParameters):
    caching: bool = False
    temperatures: Annotated[list[Temperature], BeforeValidator(as_list), Field(min_length=1)] = [0.6, 1.0]
    splits: Annotated[list[Annotated[Count, Field(gt=1)]], BeforeValidator(as_list)] = [63, 64, 65, 255, 256, 257]
    baseline: Text | None = None

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        if self.caching and self.speculates and parse_engine(self.candidate).kind != "server":
            raise ValueError('"caching" and speculation are checked one at a time; drop one of them')
        if self.caching and parse_engine(self.reference).kind == "recording":
            raise ValueError('"reference" must score the prompts that a cache is sent, so it cannot be a recording')
        return self
