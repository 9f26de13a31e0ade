"""Acceptance and speed as tidy tables. But for the first, they are of the precision that was asked for."""

import pandas as pd

from parity_lib.core.checks.latency import paired_ratio
from parity_lib.core.checks.result import Result
from parity_lib.core.passes import ALONE
from parity_lib.techniques.sampling.evidence import SAMPLED
from parity_lib.techniques.speculative.checks import by_position, cycle_table, rates
from parity_lib.techniques.speculative.evidence import DEPTH, STOP, TIMED_CASES

KINDS = {ALONE.id: "greedy", SAMPLED.id: "sampled"}
RATES = ["checked", "accepted", "acceptance"]


def acceptance(result: Result) -> pd.DataFrame:
    """The drafts of each pass that speculated, and their rates."""
    return pd.DataFrame(
        {"precision": each.precision, "path": pass_.spec.name, **rates(cycle_table(result.evidence, pass_))}
        for each in result.analyses
        for pass_ in each.comparison.passes
        if pass_.pass_id != STOP.id and any(item.drafted for item in pass_.items)
    )


def cycles_by_kind(result: Result) -> dict[str, pd.DataFrame]:
    """Of greedy decoding alone and of sampling, where a draft was checked."""
    passes = {kind: each.comparison.find(pass_id) for each in result.analyses[:1] for pass_id, kind in KINDS.items()}
    tables = {kind: cycle_table(result.evidence, pass_) for kind, pass_ in passes.items()}
    return {kind: table for kind, table in tables.items() if table["accepted"].any() or table["rejected"].any()}


def acceptance_by_position(result: Result) -> pd.DataFrame:
    """Of the first draft of a block, of the second given the first, and so on."""
    rows = [
        (kind, *row) for kind, table in cycles_by_kind(result).items() for row in by_position(table).itertuples(False)
    ]
    return pd.DataFrame(rows, columns=["decoding", "position", *RATES])


def acceptance_by_case(result: Result) -> pd.DataFrame:
    rows = []
    for kind, table in cycles_by_kind(result).items():
        for case, cycles in table.groupby("case", sort=False):
            found = rates(cycles)
            rows.append((kind, case, found["accepted"] + found["rejected"], found["accepted"], found["acceptance"]))
    return pd.DataFrame(rows, columns=["decoding", "case", *RATES])


def paces(result: Result) -> pd.DataFrame:
    """Each timed case's milliseconds a token, its prompt included: plain, which is depth 0, and at each depth."""
    rows = {
        (case, depth): 1000 * seconds
        for timing in result.evidence.timings
        if DEPTH.of(timing) is not None
        for depth, turns in ((0, timing.stock), (DEPTH.of(timing), timing.candidate))
        for case, seconds in zip(TIMED_CASES.of(timing), turns, strict=True)
    }
    return pd.DataFrame([(*key, value) for key, value in rows.items()], columns=["case", "depth", "milliseconds"])


def speed_ups(result: Result) -> pd.DataFrame:
    """At each draft depth, the time of plain decoding over that of speculation, with a 95% interval over cases."""
    return pd.DataFrame(
        {"depth": DEPTH.of(timing), **paired_ratio(timing.stock, timing.candidate)}
        for timing in result.evidence.timings
        if DEPTH.of(timing) is not None
    )
