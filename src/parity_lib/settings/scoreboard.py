"""The parameters of the scoreboard."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from parity_lib.settings.fields import Text


def _names(value: Any) -> Any:
    """A command line gives `forward,decoding` or `[forward, decoding]` as text."""
    if isinstance(value, str):
        return [name.strip("'\"") for name in value.strip().strip("[]").replace(",", " ").split()]
    return value


class ScoreboardSettings(BaseModel):
    plants: Annotated[list[Text], BeforeValidator(_names), Field(min_length=1)] = ["forward", "weights", "inputs"]
