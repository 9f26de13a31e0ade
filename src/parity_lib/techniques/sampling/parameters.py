"""The parameters and thresholds of sampling."""

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from parity_lib.core.fields import Count, Natural, Positive, Temperature, a_number
from parity_lib.core.generation import NEUTRAL, PENALTIES, Sampling
from parity_lib.core.settings import Settings
from parity_lib.core.thresholds import Thresholds

Penalty = Annotated[float, BeforeValidator(a_number), Field(ge=-2, le=2)]


class SamplingParameters(Settings):
    temperature: Temperature = 0.0
    top_k: Natural = 0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    min_p: Annotated[Temperature, Field(le=1)] = 0.0
    repetition_penalty: Positive = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    samples: Count = 2000

    @property
    def sampled(self) -> bool:
        """Whether they ask for a sample. A penalty changes greedy decoding too."""
        return self.temperature > 0 or any(getattr(self, name) != value for name, value in PENALTIES.items())

    def filtered(self, sampling: Sampling, vocab_size: int) -> Sampling:
        """With `top_k` and `top_p`. A `top_k` that keeps the whole vocabulary is none."""
        return replace(sampling, top_k=self.top_k if self.top_k < vocab_size else 0, top_p=self.top_p)

    def applied(self, sampling: Sampling, vocab_size: int) -> Sampling:
        """With all of these settings."""
        given = {name: getattr(self, name) for name in ("temperature", *NEUTRAL)}
        return self.filtered(replace(sampling, **given), vocab_size)


class SamplingThresholds(Thresholds):
    sampling_false_alarm: float = 0.003
    """The chance, shared among the tests of one sample, of finding a bias where there is none."""
    settings_false_alarm: float = 0.0005
    """The same for the small sample that is added under several settings."""
    stray_false_alarm: float = 1e-4
    """The chance that an honest sample holds a token, or a repeat, that is called too unlikely."""
    stray_share: float = 0.001
    """In 16 bits, one token and this share of a sample may lie beyond the filters."""
    power: float = 0.9
    """A sample could have caught a bias if it had this chance of doing so."""
    fewest_samples: int = 200
    widest_bias: float = 0.125
    """A sample is too small if this share of the probability could move to or from the likeliest token unseen."""
