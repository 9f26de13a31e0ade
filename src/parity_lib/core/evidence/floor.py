"""The noise floor: the error that rounding alone gives the reference's own code."""

from collections.abc import Sequence
from typing import TypeVar

from parity_lib.common.arrays import Array
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.core.evidence.trace import Errors
from parity_lib.core.thresholds import Thresholds

Size = TypeVar("Size", float, Array)


def rounding_error(size: Size, precision: Precision) -> Size:
    """The root mean square error of writing down a number of this size. No floor is below it."""
    return EPSILON[precision] * size / 4


def is_honest(squared_error: float, first: float) -> bool:
    """A reordering whose error is far above the first path's changes more than this model's rounding."""
    return squared_error <= Thresholds().widest_reordering ** 2 * first


def noise_floor(paths: Sequence[Errors]) -> Errors:
    """At each position, the largest error among the honest paths: the stock one, or float64 and its reorderings."""
    first, *others = paths
    return Errors.largest([first, *(each for each in others if is_honest(each.bands.mean(), first.bands.mean()))])
