"""Each position's error, as one multiple of the floor."""

import numpy as np
import pandas as pd

from parity_lib.common.arrays import Array
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.positions import shown
from parity_lib.core.evidence.records import PassComparison

METRICS = ("logits", "peak", "logprob")


def times_the_floor(analysis: Analysis, pass_: PassComparison) -> Array:
    """Each position's error. It is infinite where there is no number, and at least twice the limit at a defect."""
    table = analysis.positions[pass_.pass_id]
    ratios = [
        np.sqrt(table[name] / np.maximum(table[f"{name}_floor"], table[f"{name}_floor"][pass_.has_logprobs].median()))
        for name in METRICS
        if name in table
    ]
    ratio = np.nan_to_num(np.max([np.zeros(len(table)), *ratios], axis=0)) * (shown(table) & ~table["excused"])
    return np.where(
        not_finite(table, pass_), np.inf, np.maximum(ratio, 2 * analysis.limit * defects_at(analysis, pass_))
    )


def not_finite(table: pd.DataFrame, pass_: PassComparison) -> Array:
    if pass_.candidate is None:
        return ~np.isfinite(table["reported"].to_numpy()) if "reported" in table else np.zeros(len(table), bool)
    return ((pass_.candidate.nonfinite > pass_.reference.nonfinite) | ~pass_.candidate.usable) & pass_.reference.usable


def defects_at(analysis: Analysis, pass_: PassComparison) -> Array:
    table, forks = analysis.positions[pass_.pass_id], analysis.forks.get(pass_.pass_id)
    if forks is None:
        return np.zeros(len(table), bool)
    wide = forks[forks["verdict"] == "defect"]
    return pd.MultiIndex.from_frame(table[["case", "step"]]).isin(list(zip(wide["case"], wide["step"], strict=True)))
