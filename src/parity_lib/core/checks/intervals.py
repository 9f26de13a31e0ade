"""Intervals that count cases, not tokens, as the independent observations."""

import numpy as np
import pandas as pd
from scipy import special

from parity_lib.common.arrays import Array
from parity_lib.core.thresholds import Thresholds


class Slicing:
    """Rows sorted into slices by their label, and within a slice into groups that are independent of each other.

    The slices are in the order of their first rows.
    """

    def __init__(self, labels: Array, groups: Array) -> None:
        self.slice_of_row = pd.factorize(labels, use_na_sentinel=False)[0]
        self.first_rows = np.unique(self.slice_of_row, return_index=True)[1]
        cells, self.cell_of_row = np.unique(self.slice_of_row * (groups.max() + 1) + groups, return_inverse=True)
        self.slice_of_cell = cells // (groups.max() + 1)
        self.positions, self.cases = np.bincount(self.slice_of_row), np.bincount(self.slice_of_cell)

    def total(self, values: Array) -> Array:
        return np.bincount(self.slice_of_row, values)

    def ratios(
        self, error: Array, proof: Array, floor: Array, worst_floor: float, false_alarm: float, thresholds: Thresholds
    ) -> dict[str, Array]:
        """For each slice, `ratio = sqrt(sum of error / sum of floor)`, with bounds.

        Both sums are of squares, so each is roughly chi-squared. Their degrees of freedom come from the floor, which
        a fault cannot widen: few where a few rows dominate, and at most `case_freedom` for each case. The lower bound
        rests on `proof`, the part of the error that may count towards a difference.
        """
        errors, floors = self.total(error), self.total(floor)
        case_errors, case_floors = np.bincount(self.cell_of_row, error), np.bincount(self.cell_of_row, floor)
        # The square of a normal error has a second moment of 3 times its squared mean.
        within = np.minimum(3 * floors**2 / self.total(floor**2), self.positions)
        between = thresholds.case_freedom * floors**2 / np.bincount(self.slice_of_cell, case_floors**2)
        freedom = 1 / (1 / within + 1 / between)
        # A quantile is slow to compute, and thousands of single positions have the same few degrees of freedom.
        distinct, which = np.unique(freedom, return_inverse=True)

        high = errors / floors * special.fdtri(distinct, distinct, thresholds.confidence)[which]
        for index in np.flatnonzero(self.cases >= thresholds.fewest_cases):
            cells = self.slice_of_cell == index
            high[index] = max(
                high[index], clustered_ratio(case_errors[cells], case_floors[cells], thresholds.confidence)[1]
            )

        # Rounding has heavy tails, so any slice may by chance hold one row as bad as the floor's worst.
        generous = floors + worst_floor
        # That sum cannot be small by bad luck, so it counts as better known than its own freedom says.
        chance = 1 / special.fdtri(distinct + thresholds.spare_freedom, distinct, false_alarm / len(floors))[which]
        squares = {
            "ratio": errors / floors,
            "low": self.total(proof) / generous / chance,
            "high": high,
            "lenient": errors / generous,
        }
        columns = {name: np.sqrt(values) for name, values in squares.items()}
        return columns | {"row": self.first_rows, "positions": self.positions, "cases": self.cases, "freedom": freedom}


def clustered_ratio(numerators: Array, denominators: Array, confidence: float) -> tuple[float, float]:
    """One-sided bounds on a ratio of sums, by the jackknife: each entry is one case, and each is left out in turn."""
    cases, ratio = len(numerators), numerators.sum() / denominators.sum()
    if cases < 2:
        return 0.0, np.inf
    rest = np.maximum(denominators.sum() - denominators, np.finfo(float).tiny)
    margin = special.stdtrit(cases - 1, confidence) * np.sqrt(
        (cases - 1) * ((numerators.sum() - numerators) / rest).var()
    )
    # The lower bound is taken on a log scale: one very bad case is no reason to think that the ratio may be zero.
    return ratio * np.exp(-margin / ratio) if ratio else 0.0, ratio + margin
