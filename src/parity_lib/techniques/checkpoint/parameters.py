"""The parameters of exporting and proving a checkpoint."""

from parity_lib.core.fields import Count, Text
from parity_lib.techniques.prefix_cache.parameters import CacheParameters


class CheckpointParameters(CacheParameters):
    export: Text | None = None
    max_model_len: Count | None = None
