"""The cases that fail, and the position at which each begins to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from parity_lib.arrays import Array
from parity_lib.checks.positions import shown
from parity_lib.checks.rung import NAMES, RungAnalysis
from parity_lib.checks.verdicts import Check
from parity_lib.evidence.records import Block, Evidence, Item
from parity_lib.sampling import shared_length

METRICS = ("logits", "peak", "logprob")
DRAWN = ("sampled", "seeded", "stop")
"""The passes whose faults lie in the choice of tokens, and not at a position."""


@dataclass(frozen=True)
class Failure:
    """One pass that is `different`, at one precision."""

    analysis: RungAnalysis
    block: Block
    items: list[int]
    """Those that fail, the shortest first."""
    proven: bool
    """Whether each fails alone. If not, they are the ones furthest above their floor."""

    @property
    def item(self) -> Item:
        return self.block.items[self.items[0]]

    @property
    def case(self) -> str:
        return self.analysis.evidence.inputs.cases[self.item.case].id

    @property
    def position(self) -> int:
        return self.onset(self.items[0])

    def onset(self, item: int) -> int:
        """Its first position that stands out: over the limit, and halfway from there to its worst on a log scale."""
        table = self.analysis.positions[self.block.mode]
        rows = table.assign(ratio=times_the_floor(self.analysis, self.block))[_rows_of(self, item, table)]
        rows = rows.sort_values("position")
        worst = rows["ratio"].max()
        enough = min(np.sqrt(self.analysis.limit * min(worst, 1e6)), worst)
        return int(rows.loc[rows["ratio"] >= enough, "position"].iloc[0])


def _rows_of(failure: Failure, item: int, table: pd.DataFrame) -> Array:
    """The rows of a prefix that it shares with earlier cases are kept under those."""
    rows, inputs = (table["item"] == item).to_numpy(), failure.analysis.evidence.inputs
    case = inputs.cases[failure.block.items[item].case]
    if failure.block.mode == "forward" and case.start:
        shared = np.array([shared_length(case.ids, inputs.cases[other.case].ids) for other in failure.block.items])
        rows = rows | (table["position"].to_numpy() < np.minimum(shared, case.start)[table["item"]])
    return rows


def times_the_floor(analysis: RungAnalysis, block: Block) -> Array:
    """Each position's error. It is infinite where there is no number, and at least twice the limit at a defect."""
    table = analysis.positions[block.mode]
    ratios = [
        np.sqrt(table[name] / np.maximum(table[f"{name}_floor"], table[f"{name}_floor"][block.told].median()))
        for name in METRICS
        if name in table
    ]
    ratio = np.nan_to_num(np.max([np.zeros(len(table)), *ratios], axis=0)) * (shown(table) & ~table["excused"])
    return np.where(
        _not_finite(table, block), np.inf, np.maximum(ratio, 2 * analysis.limit * _defects(analysis, block))
    )


def _not_finite(table: pd.DataFrame, block: Block) -> Array:
    if block.candidate is None:
        return ~np.isfinite(table["reported"].to_numpy()) if "reported" in table else np.zeros(len(table), bool)
    return ((block.candidate.nonfinite > block.reference.nonfinite) | ~block.candidate.usable) & block.reference.usable


def _defects(analysis: RungAnalysis, block: Block) -> Array:
    table, forks = analysis.positions[block.mode], analysis.forks.get(block.mode)
    if forks is None:
        return np.zeros(len(table), bool)
    wide = forks[forks["verdict"] == "defect"]
    return pd.MultiIndex.from_frame(table[["case", "step"]]).isin(list(zip(wide["case"], wide["step"], strict=True)))


def first_failure(analyses: list[RungAnalysis], checks: list[Check]) -> Failure | None:
    """In float32 if there is one there, since its floor hides the least; in the forward pass before decoding."""
    different = {check.name.replace("answers", NAMES["forward"]) for check in checks if check.verdict == "different"}
    for analysis in sorted(analyses, key=lambda each: each.precision != "float32"):
        for block in analysis.rung.blocks:
            if block.mode not in DRAWN and f"{analysis.names[block.mode]} ({analysis.precision})" in different:
                return failure_in(analysis, block)
    return None


def failure_in(analysis: RungAnalysis, block: Block) -> Failure:
    table, slices, inputs = analysis.positions[block.mode], analysis.slices[block.mode], analysis.evidence.inputs
    named = set(slices.loc[slices["verdict"] == "different", "slice"])
    cases = {case for case in table["case"].unique() if f'in case "{case}"' in named}
    if block.mode == "forward" and len(analysis.answers):
        cases |= set(analysis.answers.loc[analysis.answers["flip"] == "defect", "case"])
    failing = set(table.loc[table["case"].isin(cases) | _not_finite(table, block) | _defects(analysis, block), "item"])
    failing |= {index for index, item in enumerate(block.items) if item.ending == "overrun"}
    if failing:
        lengths = {index: len(block.items[index].span(inputs).ids) for index in sorted(failing)}
        return Failure(analysis, block, sorted(lengths, key=lengths.__getitem__), True)
    means = pd.Series(times_the_floor(analysis, block) ** 2).groupby(table["item"]).mean().sort_values(ascending=False)
    alone = len(block.items) == 1 and bool(named)
    return Failure(analysis, block, list(means.index[means >= means.iloc[0] / 2]), alone)


def first_mismatch(evidence: Evidence) -> tuple[str, int] | None:
    """The shortest case that the two sides tokenize differently, and the first position at which they do."""
    if not evidence.mismatches:
        return None
    case, (expected, found) = min(evidence.mismatches.items(), key=lambda entry: len(entry[1][0]))
    return case, shared_length(expected, found)
