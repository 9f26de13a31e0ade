"""The error as a multiple of the floor, over all positions and in each region where a fault might live alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parity_lib.common.arrays import Array
from parity_lib.common.precision import Precision
from parity_lib.common.wording import count, figure
from parity_lib.core.checks.intervals import Slicing
from parity_lib.core.checks.positions import shown
from parity_lib.core.evidence.trace import BANDS
from parity_lib.core.passes import PassSpec
from parity_lib.core.thresholds import Thresholds
from parity_lib.core.verdicts import Verdict

METRICS = {
    "logits": "logit error",
    "kl": "KL error",
    "peak": "largest logit error",
    "logprob": "error of the reported logprobs",
    "options": "logit error of the answer options",
}
OVERALL = "over all positions"
ONE_POSITION = "position"
COLUMNS = ["facet", "key", "slice", "metric", "ratio", "low", "high", "needs", "positions", "cases", "verdict"]


@dataclass(frozen=True)
class Standard:
    """What the slices of one comparison are held to."""

    limit: float
    thresholds: Thresholds
    worst_floors: pd.Series
    """The largest weighted floor of any position in the comparison, by column."""
    forgives_one: bool
    """In 16 bits rounding alone can wreck a position, so the worst one is no proof of a fault."""


@dataclass(frozen=True)
class Facet:
    """One way to divide rows into slices."""

    keys: Array
    """For each row, what logic reads of its slice."""
    words: Callable[[int], str]
    """Those for the slice of a row."""
    labels: Array | None = None
    """What the rows of a slice share, if that is more than their key."""


def worst_floors(tables: list[pd.DataFrame]) -> pd.Series:
    return pd.concat([table.filter(like="_floor").mul(table["weight"], axis=0) for table in tables]).max()


def slice_ratios(table: pd.DataFrame, spec: PassSpec, standard: Standard, prove: bool) -> pd.DataFrame:
    """A verdict for each slice of a table of positions.

    Any slice can show a difference. If `prove`, each broad one must also show equivalence; a narrow one has too
    little data for that, and is inconclusive only where its estimate is over the limit. So a slice is `different`
    at any limit under `low`, and `equivalent` at any limit over `needs`.
    """
    table, limit, thresholds = table[~table["excused"] & shown(table)], standard.limit, standard.thresholds
    metrics = [metric for metric in METRICS if metric in table]
    if table.empty or not metrics:
        return pd.DataFrame(columns=COLUMNS)
    groups, weight = table["group"].to_numpy(), table["weight"].to_numpy()
    facets = _facets(table, spec)
    slicings = {
        name: Slicing(each.keys if each.labels is None else each.labels, groups) for name, each in facets.items()
    }
    divided = [name for name, each in slicings.items() if name == "all" or len(each.first_rows) > 1]
    tests = [(facet, metric) for facet in divided for metric in metrics]
    tests += [("all", f"band{band}") for band in range(BANDS) if f"band{band}" in table]
    weighted = {
        metric: (table[metric].to_numpy() * weight, table[f"{metric}_floor"].to_numpy() * weight)
        for metric in {metric for _, metric in tests}
    }

    parts = []
    for facet, metric in tests:
        error, floor = weighted[metric]
        proof = error.copy()
        if standard.forgives_one:
            proof[error.argmax()] = min(error.max(), floor[error.argmax()])
        worst_floor, false_alarm = standard.worst_floors[f"{metric}_floor"], thresholds.false_alarm / len(tests)
        found = slicings[facet].ratios(error, proof, floor, worst_floor, false_alarm, thresholds)
        if facet == ONE_POSITION:
            found = {name: values[[found["low"].argmax()]] for name, values in found.items()}
        found["key"] = facets[facet].keys[found["row"]].astype(object)
        found["slice"] = np.array([facets[facet].words(row) for row in found["row"]])
        if metric not in METRICS:
            found["key"] = np.array([int(metric[-1])], object)
            found["slice"] = np.array([f"in quarter {int(metric[-1]) + 1} of the vocabulary"])
            facet, metric = "vocabulary", "logits"
        parts.append(found | {"facet": np.full(len(found["low"]), facet), "metric": np.full(len(found["low"]), metric)})

    slices = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    broad = (slices["cases"] >= thresholds.fewest_cases) & (slices["freedom"] >= thresholds.broad_freedom)
    required = prove & (broad | ((slices["facet"] == "all") & (slices["metric"] == "logits")))
    wider = slices["facet"] != ONE_POSITION
    slices["needs"] = np.fmax(np.where(required, slices["high"], np.nan), np.where(wider, slices["lenient"], np.nan))
    shows = [slices["low"] > limit, slices["needs"] >= limit]
    slices["verdict"] = np.select(shows, ["different", "inconclusive"], "equivalent")
    return pd.DataFrame({name: slices[name] for name in COLUMNS})


def _facets(table: pd.DataFrame, spec: PassSpec) -> dict[str, Facet]:
    def by(column: str, words: str) -> Facet:
        keys = table[column].to_numpy()
        return Facet(keys, lambda row: words.format(keys[row]))

    positions, cases = table["position"].to_numpy(), table["case"].to_numpy()
    starts = np.array(list(map(_band_start, positions.tolist())))
    facets = {
        "all": Facet(np.full(len(table), None), lambda _: OVERALL),
        "positions": Facet(starts, lambda row: _band_words(starts[row])),
        "kind": by("kind", "in {} cases"),
        "case": by("case", 'in case "{}"'),
        ONE_POSITION: Facet(
            positions,
            lambda row: f'at position {positions[row]} of case "{cases[row]}"',
            labels=positions * len(table) + pd.factorize(cases)[0],
        ),
    }
    if "question" in table:
        facets["question"] = by("question", 'for the question "{}"')
    if "request" in table:
        facets["request"] = by("request", 'for the request "{}"')
    if spec.kind != "prefill":
        later = table["step"].to_numpy() > 0
        facets["step"] = Facet(later, lambda row: f"{'after' if later[row] else 'at'} the first generated token")
    if "batch_row" in table:
        facets["batch row"] = by("batch_row", "in row {} of a batch")
    return facets


def _band_start(position: int) -> int:
    return 0 if position < 16 else 16 if position < 64 else 1 << (position.bit_length() - 1)


def _band_words(start: int) -> str:
    return f"at positions {start} to {max(16, 4 * start if start == 16 else 2 * start) - 1}"


def overall(slices: pd.DataFrame, metric: str) -> Any:
    """The row of one metric over all positions, or None if it was not measured."""
    rows = np.flatnonzero((slices["facet"].to_numpy() == "all") & (slices["metric"].to_numpy() == metric))
    return slices.iloc[rows[0]] if len(rows) else None


def margins(slices: pd.DataFrame) -> dict[Precision, dict[str, float]]:
    """The worst pass's logit error, the largest lower bound of a result's slices, and the least limit they pass."""
    found = {}
    for precision, table in slices.groupby("precision", sort=False) if len(slices) else ():
        if len(ratios := table.query("facet == 'all' and metric == 'logits'")["ratio"]):
            found[precision] = {"ratio": ratios.max(), "shown": table["low"].max(), "needs": table["needs"].max()}
    return found


def objection(slices: pd.DataFrame, limit: float) -> tuple[Verdict, str] | None:
    """The worst that the slices show, in words; None if they show nothing amiss."""
    if set(slices["verdict"].tolist()) <= {"equivalent"}:
        return None
    different = slices[slices["verdict"] == "different"]
    if len(different):
        everywhere, worst = different[different["facet"] == "all"], _plainest(different)
        if len(everywhere) == 0:
            return "different", f"{_words(worst)}; the limit is {figure(limit)}×"
        first = everywhere.iloc[0]
        local = different[
            (different["metric"] == first["metric"])
            & different["facet"].isin(["positions", "request", "batch row", "vocabulary"])
        ]
        peak = local.loc[local["ratio"].idxmax()] if len(local) else first
        there = f", and {figure(peak['ratio'])}× {peak['slice']}" if peak["ratio"] > 1.5 * first["ratio"] else ""
        return "different", f"{_words(first)}{there}; the limit is {figure(limit)}×"
    doubtful = slices[slices["verdict"] == "inconclusive"]
    row = doubtful.loc[doubtful["low"].idxmax()]
    return "inconclusive", (
        f"{_words(row)}, but with {count(row['cases'], 'case')} it could be on either side of the {figure(limit)}× "
        f"limit (bounds {figure(row['low'])}× to {figure(row['high'])}×); more cases of that kind would settle it"
    )


def _plainest(slices: pd.DataFrame) -> Any:
    """The strongest finding; a single position only if nothing wider shows it."""
    wider = slices[slices["facet"] != ONE_POSITION]
    slices = wider if len(wider) else slices
    return slices.loc[slices["low"].idxmax()]


def _words(row: Any) -> str:
    return f"the {METRICS[row['metric']]} is {figure(row['ratio'])}× the noise floor {row['slice']}"
