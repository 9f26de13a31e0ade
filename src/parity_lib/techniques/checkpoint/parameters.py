"""The parameters of exporting and proving a checkpoint."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from parity_lib.core.fields import Count, Text, as_mapping
from parity_lib.techniques.prefix_cache.parameters import CacheParameters


class CheckpointParameters(CacheParameters):
    export: Text | None = None
    max_model_len: Count | None = None
    launch_options: Annotated[dict[str, Any] | None, BeforeValidator(as_mapping)] = None
