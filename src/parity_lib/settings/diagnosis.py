"""The parameters of the search for a cause."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field


def _names(value: Any) -> Any:
    """A command line gives one case's id as it is, and papermill turns one of digits into a number."""
    return [str(name) for name in value] if isinstance(value, list | tuple) else [str(value)]


class DiagnosisSettings(BaseModel):
    diagnose: bool = True
    cases: Annotated[list[str], BeforeValidator(_names), Field(min_length=1)] | None = None
