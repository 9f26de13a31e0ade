"""The parameters of the search for a cause."""

from pydantic import BaseModel


class DiagnosisSettings(BaseModel):
    pass
