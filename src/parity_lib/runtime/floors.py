"""Which honest paths to run for the noise floor. float64 is the slowest, and often adds nothing to it."""

from bisect import bisect_left
from itertools import accumulate

from parity_lib.common.precision import Precision
from parity_lib.core.evidence.floor import float64_adds_nothing, honest_paths, is_far_higher
from parity_lib.core.evidence.scores import Scores
from parity_lib.core.evidence.trace import Errors, ScoringRequest
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.runner import Weights

TRIAL_SPANS, TRIAL_ROWS = 4, 32
"""float64 first runs on at least so many."""


def floors(
    reference: Reference, spans: list[ScoringRequest], weights: Weights | None, precision: Precision, added: bool
) -> tuple[list[list[Scores]], Errors | None]:
    """Each path's errors on all of these spans, and float64's in its trial if it stopped there.

    For `added` passes, the workload has been the trial.
    """
    paths = reference.floor_paths(precision, weights)
    if precision != "float32":
        return [reference.floor(path, spans, weights) for path in paths], None
    float64, shifted = paths
    if added and not reference.float64_matters:
        return [reference.floor(shifted, spans, weights)], None
    rows = [*accumulate(len(reference.inputs.positions(span)) for span in spans)]
    size = max(TRIAL_SPANS, bisect_left(rows, TRIAL_ROWS) + 1)
    size = len(spans) if added or 2 * size > len(spans) else size
    found = [reference.floor(float64, spans[:size], weights), reference.floor(shifted, spans, weights)]
    if size < len(spans) and float64_adds_nothing(*map(_errors, found)):
        reference.float64_matters = not is_far_higher(*map(_errors, found))
        return found[1:], _errors(found[0])
    found[0] = reference.floor(float64, spans, weights)
    errors = [*map(_errors, found)]
    honest = [found[index] for index in honest_paths(errors)]
    reference.float64_matters = len(honest) < 2 or not is_far_higher(*errors)
    return honest, None


def _errors(path: list[Scores]) -> Errors:
    return Errors.join([scores.errors for scores in path])
