"""What is kept of the search for a cause."""

from pydantic import BaseModel


class Diagnosis(BaseModel):
    pass
