"""The floor at float32, where the stock path is the reference itself."""

from parity_lib.evidence.trace import Errors
from parity_lib.thresholds import Thresholds


def float32_floor(float64: Errors, *reorderings: Errors) -> Errors:
    """At each position, the largest error among float64 and the reorderings that are honest for this model."""
    widest = Thresholds().widest_reordering ** 2 * float64.bands.mean()
    return Errors.largest([float64, *(errors for errors in reorderings if errors.bands.mean() <= widest)])
