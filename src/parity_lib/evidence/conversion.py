"""What is kept of a converted checkpoint: its tensors beside the source's, and its reload."""

from pydantic import BaseModel


class Conversion(BaseModel):
    pass
