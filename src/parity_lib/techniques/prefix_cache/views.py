"""The tables and figures of a cache report."""

import numpy as np
import pandas as pd

from parity_lib.common.wording import figure
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Table
from parity_lib.display.theme import BAND, COLOURS, Plot, panels
from parity_lib.techniques.prefix_cache.checks import ReuseAnalysis, pinned_findings, reuse_analyses
from parity_lib.techniques.prefix_cache.evidence import BASELINE, layer_of
from parity_lib.techniques.prefix_cache.hits import counted

SHOWN_DIGITS = 12
MARKERS = {"recomputed": "o", "restored": "x"}


def _kind(request: str) -> str:
    return f"receipts, {request}" if request in ("cold", "warm") else request


def requests(result: Result) -> Table:
    """For each kind of request: how much was reused, and how far the answers are from the reference."""
    table: dict[str, dict[str, object]] = {}
    for each in reuse_analyses(result.analyses):
        rows = pd.concat([rows for rows in each.analysis.positions.values() if "request" in rows])
        for kind in dict.fromkeys(served.item.request for served in each.served):
            served = [served for served in each.served if served.item.request == kind]
            counts = {
                "request": _kind(kind),
                "asked": len(served),
                "prompt tokens": sum(one.prompt for one in served),
                "cached" if counted(each.served) else "cached, as claimed": sum(one.cached for one in served),
            }
            row = table.setdefault(kind, dict(counts))
            for metric in [metric for metric in ("logits", "logprob") if metric in rows][:1]:
                own = rows[(rows["request"] == kind) & (rows["token"] >= 0)]
                error, floor = (own[name] @ own["weight"] for name in (metric, f"{metric}_floor"))
                row[f"error / floor, {each.precision}"] = np.sqrt(error / floor) if floor else np.nan
    return Table(pd.DataFrame(table.values()), "No request was served.", most_rows=None)


def receipts(result: Result) -> Table:
    rows = [
        {
            "precision": each.precision,
            "temperature": receipt.temperature,
            "run": "warm" if receipt.warm else "cold",
            "prompt": len(receipt.state.ids) - len(receipt.tokens),
            "cached": "not shown" if receipt.cached_tokens is None else receipt.cached_tokens,
            "text": "".join(served.item.pieces),
            "final logits": receipt.state.logits.sha256[:SHOWN_DIGITS] if receipt.state.logits else "not shown",
            "arrays": len([place for place in receipt.state.arrays if place]),
            "seconds": receipt.seconds,
        }
        for each in reuse_analyses(result.analyses)
        for receipt, served in zip(
            each.receipts, [served for served in each.served if served.request.temperature is not None], strict=True
        )
    ]
    return Table(pd.DataFrame(rows), "There is no receipt.", most_rows=None)


def pinned(result: Result) -> Table:
    baseline = BASELINE.of(result.evidence)
    findings = pinned_findings(baseline, reuse_analyses(result.analyses)) if baseline else []
    rows = [{"run": run, "verdict": verdict, "reason": words} for run, (verdict, words) in findings]
    return Table(pd.DataFrame(rows), "No receipt was compared with a baseline.", most_rows=None)


def states(result: Result) -> Table:
    rows = [
        {
            "precision": each.precision,
            "run": warm.label,
            "against": twin.item.request,
            "verdict": comparison.finding[0],
            "reason": comparison.finding[1],
        }
        for each in reuse_analyses(result.analyses)
        for warm, twin, comparison in each.pairs
    ]
    return Table(pd.DataFrame(rows), "No two states after the same tokens were shown.", most_rows=None)


def _by_layer(analysis: ReuseAnalysis) -> pd.DataFrame:
    rows = [
        (twin.item.request, layer_of(place), error, comparison.floor_at(place), comparison.limit)
        for _, twin, comparison in analysis.pairs
        for place, error in comparison.errors.items()
        if place and comparison.floor
    ]
    table = pd.DataFrame(rows, columns=["against", "layer", "error", "floor", "limit"])
    return table.groupby(["against", "layer"], as_index=False).max()


def error_by_layer(result: Result) -> Plot | Table:
    tables = {each.precision: table for each in reuse_analyses(result.analyses) if len(table := _by_layer(each))}
    if not tables:
        return Table(pd.DataFrame(), "There is no error by layer: that needs two states after the same tokens.")
    worst = [
        f"{figure((table['error'] / table['floor']).max())} times the floor in {precision}"
        for precision, table in tables.items()
    ]
    with panels(f"In its worst layer, warm state is off by {' and '.join(worst)}", len(tables), 3.7) as (plot, axes):
        for panel, (precision, table) in zip(axes, tables.items(), strict=True):
            floor, bottom = table.groupby("layer")[["floor", "limit"]].max(), table["floor"].min() / 30
            panel.fill_between(floor.index, bottom, floor["limit"] * floor["floor"], label="within rounding", **BAND)
            panel.plot(floor.index, floor["floor"], color=COLOURS["stock"], linewidth=1, label="the floor")
            for against, rows in table.groupby("against"):
                style = {"color": COLOURS["candidate"], "markersize": 4, "clip_on": False}
                errors = rows["error"].clip(bottom, 10)
                panel.plot(rows["layer"], errors, MARKERS[against], label=f"warm against {against}", **style)
            panel.set(yscale="log", title=precision, xlabel="layer", ylabel="error / norm of the array")
            panel.set_ylim(bottom=bottom)
            panel.locator_params("x", integer=True)
    return plot
