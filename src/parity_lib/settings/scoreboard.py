"""The parameters of the scoreboard."""

from pydantic import BaseModel


class ScoreboardSettings(BaseModel):
    pass
