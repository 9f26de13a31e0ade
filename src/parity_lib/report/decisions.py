"""Views of a decision model's result.

A question has as few as two logits, so its own floor may be near zero by luck, and its ratio to that floor says little.
These views leave such ratios out. The verdict allows for them in its bounds.
"""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd

from parity_lib.checks.result import Result
from parity_lib.checks.rung import RungAnalysis
from parity_lib.report import figures
from parity_lib.report.pages import Table
from parity_lib.report.tables import NO_QUESTIONS
from parity_lib.report.theme import Plot

LONGEST_STATE = 100


def slices(result: Result) -> Plot | Table:
    """The logit error as a multiple of the floor, over all questions and by their length."""
    return figures.slices(replace(result, rungs=[_broad(rung) for rung in result.rungs]))


def _broad(rung: RungAnalysis) -> RungAnalysis:
    broad = copy(rung)
    broad.slices = {
        mode: table[table["facet"] != "case"].sort_values("slice", key=_first_number, na_position="first")
        for mode, table in rung.slices.items()
    }
    return broad


def _first_number(labels: pd.Series) -> pd.Series:
    return labels.str.extract(r"(\d+)", expand=False).astype(float)


def most_moved(result: Result, count: int = 3) -> Table:
    """At each precision, the options whose probability is furthest from the reference's, one for each question."""
    states = {case.id: case.decision.question[0] for case in result.evidence.inputs.cases if case.decision}
    rows = []
    for rung in result.rungs:
        worst = rung.answers.sort_values("candidate_vs_reference", ascending=False, na_position="first")
        for row in worst.head(count).itertuples():
            option, state = np.abs(np.subtract(row.p_candidate, row.p_reference)).argmax(), states[row.case]
            rows.append(
                {
                    "precision": rung.precision,
                    "case": row.case,
                    "text": state[:LONGEST_STATE] + "…" * (len(state) > LONGEST_STATE),
                    "option": row.choices[option],
                    "reference's probability": row.p_reference[option],
                    "stock − reference": row.p_stock[option] - row.p_reference[option],
                    "candidate − reference": row.p_candidate[option] - row.p_reference[option],
                }
            )
    return Table(pd.DataFrame(rows), NO_QUESTIONS)
