"""Intervals that count cases, not tokens, as the independent observations."""

import numpy as np
import pandas as pd
from scipy import stats

from parity_lib.arrays import Array
from parity_lib.thresholds import Thresholds


def ratio_intervals(rows: pd.DataFrame, worst_floor: float, false_alarm: float, thresholds: Thresholds) -> pd.DataFrame:
    """For each `label`, `ratio = sqrt(sum of error / sum of floor)` over its rows, with bounds clustered by `group`.

    The lower bound rests on `proof`, the part of the error that may count towards a difference.

    Both sums are of squares, so each is roughly chi-squared. Their degrees of freedom come from the floor, which a
    fault cannot widen: few where a few rows dominate, and at most `case_freedom` for each case.
    """
    cases = rows.assign(square=rows["floor"] ** 2, n=1).groupby(["label", "group"], sort=False).sum()
    sums = cases.assign(case_square=cases["floor"] ** 2, cases=1).groupby("label", sort=False).sum()
    # The square of a normal error has a second moment of 3 times its squared mean.
    within = np.minimum(3 * sums["floor"] ** 2 / sums["square"], sums["n"])
    between = thresholds.case_freedom * sums["floor"] ** 2 / sums["case_square"]
    freedom = 1 / (1 / within + 1 / between)

    # Rounding has heavy tails, so any slice may by chance hold one row as bad as the floor's worst.
    generous = sums["floor"] + worst_floor
    # Half the freedom, because the floor's sum is as noisy as the candidate's.
    chance = stats.chi2.isf(false_alarm / len(sums), freedom / 2) / (freedom / 2)
    squared = sums["error"] / sums["floor"]
    high = squared * stats.f.ppf(thresholds.confidence, freedom, freedom)
    for label in sums.index[sums["cases"] >= thresholds.fewest_cases]:
        spread = cases.loc[label]
        bounds = clustered_ratio(spread["error"].to_numpy(), spread["floor"].to_numpy(), thresholds.confidence)
        high[label] = max(high[label], bounds[1])
    columns = {
        "ratio": squared,
        "low": sums["proof"] / generous / chance,
        "high": high,
        "lenient": sums["error"] / generous,
    }
    table = pd.DataFrame(columns) ** 0.5
    return table.assign(positions=sums["n"], cases=sums["cases"], freedom=freedom)


def clustered_ratio(numerators: Array, denominators: Array, confidence: float) -> tuple[float, float]:
    """One-sided bounds on a ratio of sums, by the jackknife: each entry is one case, and each is left out in turn."""
    cases, ratio = len(numerators), numerators.sum() / denominators.sum()
    if cases < 2:
        return 0.0, np.inf
    rest = np.maximum(denominators.sum() - denominators, np.finfo(float).tiny)
    margin = stats.t.ppf(confidence, cases - 1) * np.sqrt((cases - 1) * ((numerators.sum() - numerators) / rest).var())
    return max(ratio - margin, 0.0), ratio + margin
