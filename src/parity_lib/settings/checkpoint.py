"""The parameters of exporting and proving a checkpoint."""

from pydantic import BaseModel


class CheckpointSettings(BaseModel):
    pass
