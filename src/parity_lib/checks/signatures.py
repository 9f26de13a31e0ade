"""Whether the candidate's error is the signature of a suspect."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from parity_lib.arrays import Array
from parity_lib.evidence.diagnosis import Lineup, Trial
from parity_lib.thresholds import Thresholds

TOUCHED = 0.02
"""A suspect touches a cell where its signature there is this share of its largest, both taken against the floor."""


@dataclass(frozen=True)
class Fit:
    """One trial, over the cells that its suspect touches: a fault that begins late is judged on late positions."""

    trial: Trial
    error: float
    """The candidate's, as a multiple of the floor."""
    left: float
    """The same, once the suspect is applied to the reference."""
    slope: float
    """How much of the signature the error holds: 1 for the very fault, 0 for none of it."""
    spread: float
    """The slope's standard error, by the jackknife over cells."""
    freedom: float
    share: float
    """Of the squared error, what the signature accounts for at that slope."""

    @property
    def explained(self) -> float:
        """The same at a slope of 1."""
        return 1 - (self.left / self.error) ** 2 if self.error else 0.0


def fit(lineup: Lineup, trial: Trial) -> Fit:
    strength = trial.size / lineup.floor
    cells = strength >= min(TOUCHED * strength.max(), 1.0)
    size, along, floor = trial.size[cells], trial.along[cells], lineup.floor[cells].sum()
    error, left = (float(np.sqrt(sums[cells].sum() / floor)) for sums in (lineup.error, trial.left))
    if not size.sum() or not error:
        return Fit(trial, error, left, 0.0, np.inf, 0.0, 0.0)
    slope = float(along.sum() / size.sum())
    share = slope * float(along.sum() / lineup.error[cells].sum())
    return Fit(trial, error, left, slope, _spread(along, size), float(size.sum() ** 2 / (size**2).sum() - 1), share)


def _spread(along: Array, size: Array) -> float:
    rest = size.sum() - size
    if len(size) < 2 or not rest.all():
        return np.inf
    return float(np.sqrt((len(size) - 1) * ((along.sum() - along) / rest).var()))


def left_overall(lineup: Lineup, trial: Trial) -> float:
    """The error that remains over all cells, as a multiple of the floor."""
    return float(np.sqrt(trial.left.sum() / lineup.floor.sum()))


def detected(lineup: Lineup, thresholds: Thresholds) -> list[Fit]:
    """The signatures that the error is shown to hold, in a size that rounding does not give. The strongest first."""

    def shown(each: Fit) -> bool:
        if each.freedom < 1 or each.share < thresholds.signature_share:
            return False
        slope = abs(each.slope) if each.trial.either_way else each.slope
        by_chance = special.stdtrit(each.freedom, 1 - thresholds.signature_false_alarm / (2 * len(lineup.trials)))
        least = slope - special.stdtrit(each.freedom, thresholds.confidence) * each.spread
        return slope > by_chance * each.spread and least > thresholds.signature_slope

    return sorted(filter(shown, (fit(lineup, trial) for trial in lineup.trials)), key=lambda each: -each.share)


def reproduces(lineup: Lineup, trial: Trial, thresholds: Thresholds, slack: float = 1.0) -> bool:
    """Whether the reference, with this suspect, gives the candidate's outputs: where it acts, and over all cells."""
    precision, there = lineup.precision, fit(lineup, trial)
    overall = float(np.sqrt(lineup.error.sum() / lineup.floor.sum())), left_overall(lineup, trial)
    return there.explained >= thresholds.least_explained[precision] / slack and all(
        left**2 <= slack * (thresholds.reproduced[precision] ** 2 + thresholds.unexplained[precision] * error**2)
        for error, left in ((there.error, there.left), overall)
    )


def named(lineup: Lineup | None, thresholds: Thresholds) -> list[Trial]:
    """The trials that reproduce the candidate, the closest first."""
    if lineup is None:
        return []
    trials = [trial for trial in lineup.trials if reproduces(lineup, trial, thresholds)]
    return sorted(trials, key=lambda trial: trial.left.sum())
