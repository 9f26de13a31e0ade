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


def honest_paths(paths: Sequence[Errors]) -> list[int]:
    """A reordering whose error is far above the first path's changes more than this model's rounding."""
    most = Thresholds().widest_reordering ** 2 * paths[0].bands.mean()
    return [index for index, each in enumerate(paths) if not index or each.bands.mean() <= most]


def noise_floor(paths: Sequence[Errors]) -> Errors:
    """At each position, the largest error among the honest paths: the stock one, or float64 and its reorderings."""
    return Errors.largest([paths[index] for index in honest_paths(paths)])
