"""The parameters of exporting and proving a checkpoint."""

from pydantic import BaseModel

from parity_lib.settings.fields import Count, Text


class CheckpointSettings(BaseModel):
    export: Text | None = None
    max_model_len: Count | None = None
