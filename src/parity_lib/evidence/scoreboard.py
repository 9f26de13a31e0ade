"""What is kept of each planted fault and honest difference."""

from pydantic import BaseModel


class Scoreboard(BaseModel):
    pass
