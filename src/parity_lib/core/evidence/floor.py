"""The noise floor: the error that rounding alone gives the reference's own code."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.core.evidence.trace import Errors
from parity_lib.core.thresholds import Thresholds

Size = TypeVar("Size", float, Array)
FAR_HIGHER = 3.0


def rounding_error(size: Size, precision: Precision) -> Size:
    """The root mean square error of writing down a number of this size. No floor is below it."""
    return EPSILON[precision] * size / 4


def honest_paths(paths: Sequence[Errors]) -> list[int]:
    """A reordering whose error is far above the first path's changes more than this model's rounding."""
    most = Thresholds().widest_reordering ** 2 * paths[0].bands.mean()
    return [index for index, each in enumerate(paths) if not index or each.bands.mean() <= most]


def is_far_higher(float64: Errors, other: Errors) -> bool:
    """On average, in the first rows of the other path: those that float64 has too."""
    return bool(other.bands[: len(float64.bands)].mean() >= FAR_HIGHER**2 * float64.bands.mean())


def float64_adds_nothing(float64: Errors, other: Errors) -> bool:
    """Judged from its first rows. A shift leaves the first position as it is, so there the usual floor must do."""
    least = rounding_error(Thresholds().logit_range["float32"][0], "float32") ** 2
    own, theirs = float64.bands.mean(axis=1), other.bands.mean(axis=1)[: len(float64.bands)]
    covered = (own <= theirs.clip(min=max(least, np.median(theirs)))).all()
    higher = is_far_higher(float64, other) or FAR_HIGHER**2 * own.mean() < least
    return bool(covered and higher and len(honest_paths([float64, other])) == 2)


def with_trial(floor: Errors, trial: Errors | None) -> Errors:
    """Where the other path rounded exactly as the reference did, float64's largest error in its trial stands in."""
    if trial is None:
        return floor
    filled, unmoved = {name: values.copy() for name, values in floor}, ~floor.bands.any(axis=1)
    for name, values in trial:
        filled[name][unmoved] = values[trial.bands.mean(axis=1).argmax()]
    return Errors(**filled)


def noise_floor(paths: Sequence[Errors]) -> Errors:
    """At each position, the largest error among the honest paths: the stock one, or float64 and its reorderings."""
    return Errors.largest([paths[index] for index in honest_paths(paths)])
