"""The parameters of the search for a cause."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field


def _names(value: Any) -> Any:
    """A command line gives one case's id as it is, and papermill turns one of digits into a number."""
    return [str(name) for name in value] if isinstance(value, list | tuple) else [str(value)]


class DiagnosisSettings(BaseModel):
    diagnose: bool | None = None
    only: Annotated[list[str], BeforeValidator(_names), Field(min_length=1)] | None = None

    @property
    def diagnoses(self) -> bool:
        """Unless `diagnose` says otherwise or, where that is not set, PARITY_DIAGNOSE is 0."""
        return os.environ.get("PARITY_DIAGNOSE") != "0" if self.diagnose is None else self.diagnose
