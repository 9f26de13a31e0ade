"""The cases that fail, and the position at which each begins to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from parity_lib.common.arrays import Array
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.ratios import defects_at, not_finite, times_the_floor
from parity_lib.core.evidence.records import PassComparison, SequenceOutput
from parity_lib.core.generation import shared_length
from parity_lib.core.verdicts import Check
from parity_lib.techniques.blocks.checks import CHECKS, Judged
from parity_lib.techniques.blocks.evidence import BLOCKS
from parity_lib.techniques.blocks.slices import standing_out


@dataclass(frozen=True)
class Failure:
    """One pass that is `different`, at one precision."""

    analysis: Analysis
    pass_: PassComparison
    items: list[int]
    """Those that fail, the shortest first."""
    proven: bool
    """Whether each fails alone. If not, they are the ones furthest above their floor."""
    of_outputs: bool = True
    """False where the outputs pass, and only the blocks show it."""

    @property
    def item(self) -> SequenceOutput:
        return self.pass_.items[self.items[0]]

    @property
    def case(self) -> str:
        return self.analysis.evidence.inputs.case(self.item.case).id

    @property
    def position(self) -> int:
        return self.onset(self.items[0])

    def onset(self, item: int) -> int:
        """Its first position that stands out: over the limit, and halfway from there to its worst on a log scale."""
        table = self.analysis.positions[self.pass_.pass_id]
        rows = table.assign(ratio=times_the_floor(self.analysis, self.pass_))[_rows_of(self, item, table)]
        rows = rows.sort_values("position")
        worst = rows["ratio"].max()
        enough = min(np.sqrt(self.analysis.limit * min(worst, 1e6)), worst)
        return int(rows.loc[rows["ratio"] >= enough, "position"].iloc[0])


def _rows_of(failure: Failure, item: int, table: pd.DataFrame) -> Array:
    """The rows of a prefix that it shares with earlier cases are kept under those."""
    rows, inputs = (table["item"] == item).to_numpy(), failure.analysis.evidence.inputs
    case = inputs.case(failure.pass_.items[item].case)
    if failure.pass_.pass_id == "forward" and case.start:
        shared = np.array([shared_length(case.ids, inputs.cases[other.case].ids) for other in failure.pass_.items])
        rows = rows | (table["position"].to_numpy() < np.minimum(shared, case.start)[table["item"]])
    return rows


def first_failure(analyses: list[Analysis], checks: list[Check]) -> Failure | None:
    """In float32 if there is one there, since its floor hides the least; in the forward pass before decoding."""
    different = {(check.pass_id, check.precision) for check in checks if check.verdict == "different"}
    for analysis in sorted(analyses, key=lambda each: each.precision != "float32"):
        for pass_ in analysis.comparison.passes:
            if pass_.spec.locates and (pass_.pass_id, analysis.precision) in different:
                return failure_in(analysis, pass_)
    return None


def failure_of_blocks(analyses: list[Analysis], checks: list[Check]) -> Failure | None:
    """In the sequence that shows the first of them best."""
    different = {check.precision for check in checks if check.id in CHECKS and check.verdict == "different"}
    for analysis in sorted(analyses, key=lambda each: each.precision != "float32"):
        if analysis.precision in different and (blocks := BLOCKS.of(analysis.comparison)):
            failing, inputs = Judged(analysis.evidence, analysis.comparison, blocks).failing, analysis.evidence.inputs
            watched = blocks.sequences[standing_out(failing)[0].sequence if failing else 0]
            if pass_ := analysis.comparison.find(watched.pass_id):
                items = [index for index, item in enumerate(pass_.items) if inputs.case(item.case).id == watched.case]
                return Failure(analysis, pass_, items or [0], bool(items), of_outputs=False)
    return None


def failure_in(analysis: Analysis, pass_: PassComparison) -> Failure:
    table, slices, inputs = analysis.positions[pass_.pass_id], analysis.slices[pass_.pass_id], analysis.evidence.inputs
    named = slices[slices["verdict"] == "different"]
    cases = set(named.loc[named["facet"] == "case", "key"])
    if pass_.pass_id == "forward" and len(analysis.answers):
        cases |= set(analysis.answers.loc[analysis.answers["flip"] == "defect", "case"])
    failing = set(table.loc[table["case"].isin(cases) | not_finite(table, pass_) | defects_at(analysis, pass_), "item"])
    failing |= {index for index, item in enumerate(pass_.items) if item.ending == "overrun"}
    if failing:
        lengths = {index: len(pass_.items[index].span(inputs).ids) for index in sorted(failing)}
        return Failure(analysis, pass_, sorted(lengths, key=lengths.__getitem__), True)
    means = pd.Series(times_the_floor(analysis, pass_) ** 2).groupby(table["item"]).mean().sort_values(ascending=False)
    alone = len(pass_.items) == 1 and len(named) > 0
    return Failure(analysis, pass_, list(means.index[means >= means.iloc[0] / 2]), alone)
