"""The parameters and thresholds of the scoreboard."""

from typing import Annotated

from pydantic import Field

from parity_lib.core.fields import Words
from parity_lib.core.thresholds import Thresholds
from parity_lib.techniques.speculative.parameters import SpeculativeParameters


class ScoreboardParameters(SpeculativeParameters):
    plants: Annotated[Words, Field(min_length=1)] = ["forward", "weights", "inputs"]


class ScoreboardThresholds(Thresholds):
    most_inconclusive: float = 0.05
    """The share of a scoreboard's honest differences that may be `inconclusive`."""
