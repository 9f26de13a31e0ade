"""The parameters of a report over architectures."""

from typing import Self

from pydantic import model_validator

from parity_lib.core.fields import Count, Names
from parity_lib.core.settings import Settings


class ArchitectureParameters(Settings):
    architectures: Names | None = None
    shards: Count = 1
    shard: Count = 1

    @model_validator(mode="after")
    def _among_the_shards(self) -> Self:
        if self.shard > self.shards:
            raise ValueError(f'"shard" is {self.shard}, and there are only {self.shards}; raise "shards"')
        return self
