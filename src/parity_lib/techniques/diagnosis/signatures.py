"""Whether the candidate's error is the signature of a suspect."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from parity_lib.common.arrays import Array
from parity_lib.techniques.blocks.wording import constant_value
from parity_lib.techniques.diagnosis.evidence import TENSORS, Diagnosis, Lineup, SuspectTrial
from parity_lib.techniques.diagnosis.parameters import DiagnosisThresholds

TOUCHED = 0.02
"""A suspect touches a stretch where its signature is this share of its largest, both taken against the floor."""
MOST, NEARLY_ALL = 0.5, 0.95
ALIKE = 1.02
"""Two suspects cannot be told apart if the squared errors that they leave are within this factor."""
SHARED = 0.33
"""Rounding the weights leans every path the same way. A lean is no fault if the stock path has this much of it."""


@dataclass(frozen=True)
class Fit:
    """One trial, over what its suspect touches: a fault that begins late is judged on late positions."""

    trial: SuspectTrial
    error: float
    """The candidate's, as a multiple of the floor."""
    left: float
    """The same, once the suspect is applied to the reference."""
    size: float
    """The signature's square, as a multiple of the floor's."""
    slope: float
    """How much of the signature the error holds: 1 for the very fault, 0 for none of it."""
    spread: float
    """The slope's standard error, by the jackknife."""
    freedom: float
    share: float
    """Of the squared error, what the signature accounts for at that slope."""

    @property
    def explained(self) -> float:
        """The same at a slope of 1."""
        return 1 - (self.left / self.error) ** 2 if self.error else 0.0


def fit(lineup: Lineup, trial: SuspectTrial, singly: bool = False) -> Fit:
    """Each stretch is one observation or, `singly`, each position."""
    groups = np.arange(lineup.positions) if singly else lineup.stretches
    columns = (trial.size, trial.along, trial.left, lineup.error, lineup.floor)
    sums = np.array([np.bincount(groups, column) for column in columns])
    strength = sums[0] / sums[-1]
    size, along, left, error, floor = sums[:, strength >= min(TOUCHED * strength.max(), 1.0)]
    ratios = (
        float(np.sqrt(error.sum() / floor.sum())),
        float(np.sqrt(left.sum() / floor.sum())),
        float(size.sum() / floor.sum()),
    )
    if not size.sum() or not error.sum():
        return Fit(trial, *ratios, 0.0, np.inf, 0.0, 0.0)
    slope, freedom = float(along.sum() / size.sum()), float(size.sum() ** 2 / (size**2).sum() - 1)
    return Fit(trial, *ratios, slope, _spread(along, size), freedom, slope * float(along.sum() / error.sum()))


def _spread(along: Array, size: Array) -> float:
    rest = size.sum() - size
    if len(size) < 2 or not rest.all():
        return np.inf
    return float(np.sqrt((len(size) - 1) * ((along.sum() - along) / rest).var()))


def left_overall(lineup: Lineup, trial: SuspectTrial) -> float:
    """The error that remains over all positions, as a multiple of the floor."""
    return float(np.sqrt(trial.left.sum() / lineup.floor.sum()))


def detected(lineup: Lineup, thresholds: DiagnosisThresholds) -> list[Fit]:
    """The signatures that the error is shown to hold, in a size that rounding does not give. The strongest first."""

    def shown(each: Fit, share: float) -> bool:
        # A path that is finer than the floor may lean as it likes, so long as that is small beside the floor.
        if each.freedom < 1 or each.share * min(each.error, 1) ** 2 < share:
            return False
        control = each.trial.control
        if control is not None and control.sum() / each.trial.along.sum() > SHARED:
            return False
        slope = abs(each.slope) if each.trial.either_way else each.slope
        by_chance = special.stdtrit(each.freedom, 1 - thresholds.signature_false_alarm / (2 * len(lineup.trials)))
        least = slope - special.stdtrit(each.freedom, thresholds.confidence) * each.spread
        return slope > by_chance * each.spread and least > thresholds.signature_slope

    found = []
    for trial in lineup.trials:
        each, share = fit(lineup, trial), thresholds.signature_share
        if each.freedom < thresholds.fewest_cases - 1 and not shown(each, share):
            # It touches too few stretches to count them. Positions are less independent, so it must account for more.
            each, share = fit(lineup, trial, singly=True), MOST
        found += [each] if shown(each, share) else []
    return sorted(found, key=lambda each: -each.share)


def reproduces(lineup: Lineup, trial: SuspectTrial, thresholds: DiagnosisThresholds, slack: float = 1.0) -> bool:
    """Whether the reference, with this suspect, gives the candidate's outputs: where it acts, and everywhere."""
    precision, there = lineup.precision, fit(lineup, trial)
    overall = float(np.sqrt(lineup.error.sum() / lineup.floor.sum())), left_overall(lineup, trial)
    return there.explained >= thresholds.least_explained[precision] / slack and all(
        left**2 <= slack * (thresholds.reproduced[precision] ** 2 + thresholds.unexplained[precision] * error**2)
        for error, left in ((there.error, there.left), overall)
    )


def named(lineup: Lineup | None, thresholds: DiagnosisThresholds) -> list[SuspectTrial]:
    """The trials that reproduce the candidate: the closest first, and among equals the one that assumes the least."""
    if lineup is None:
        return []
    trials = [trial for trial in lineup.trials if reproduces(lineup, trial, thresholds)]
    least = min((trial.left.sum() for trial in trials), default=0)

    def guesses(trial: SuspectTrial) -> int:
        return sum((change.value is not None) + (change.suspect == TENSORS) for change in trial.changes)

    return sorted(trials, key=lambda trial: (max(trial.left.sum(), ALIKE * least), guesses(trial), trial.left.sum()))


def certain(diagnosis: Diagnosis, trial: SuspectTrial) -> bool:
    """In 16 bits a similar fault reproduces a small error as well, unless the candidate itself shows the change."""
    lineup, stated = diagnosis.confirmation, [theirs for _, theirs in diagnosis.settings.values() if theirs is not None]
    assert lineup is not None
    stated += map(constant_value, diagnosis.constants)
    shown = all(change.suspect == TENSORS or change.value in stated for change in trial.changes)
    return lineup.precision == "float32" or shown or fit(lineup, trial).explained >= NEARLY_ALL
