"""The figures of a report. Where there is nothing to plot, each gives a sentence that says so."""

import numpy as np
import pandas as pd

from parity_lib.common.wording import figure
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Table, nothing
from parity_lib.display.theme import BAND, COLOURS, Plot, panels, plain_ticks
from parity_lib.techniques.server import views as server

POSITION_BINS = 40
PLOTTED_FACETS = ("all", "positions", "vocabulary")


def _with_logits(result: Result) -> list[Analysis]:
    return [analysis for analysis in result.analyses if "forward" in analysis.positions]


def slices(result: Result) -> Plot | Table:
    """Each broad slice's logit error as a multiple of the floor, and each pass's worst case."""
    tables = {analysis: table for analysis in result.analyses if len(table := _plotted_slices(analysis))}
    if not tables:
        return nothing("The candidate showed tokens only, so there is no error to measure.")
    worst = [
        f"{figure(table['ratio'].max())} times the floor in {analysis.precision}" for analysis, table in tables.items()
    ]
    labels = list(dict.fromkeys(label for table in tables.values() for label in table["label"]))
    title = f"In the worst of these slices, the error is {' and '.join(worst)}"
    with panels(title, len(tables), 1.7 + 0.24 * len(labels), sharey=True) as (plot, axes):
        for panel, (analysis, table) in zip(axes, tables.items(), strict=True):
            rows = table["label"].map(labels.index)
            left = max(min(0.1, table["ratio"].min() / 2), 1e-3)
            right = 2 * max(analysis.limit, table["ratio"].max())
            panel.axvspan(left, analysis.limit, label="within rounding", **BAND)
            panel.axvline(1, color=COLOURS["stock"], linewidth=1, label="the floor")
            panel.hlines(
                rows, table["low"].clip(left), table["high"].clip(left), color=COLOURS["candidate"], linewidth=1
            )
            panel.plot(
                table["ratio"].clip(left),
                rows,
                "o",
                color=COLOURS["candidate"],
                markersize=5,
                label="candidate",
                clip_on=False,
            )
            panel.set(xscale="log", xlim=(left, right), title=analysis.precision, xlabel="error / floor")
            plain_ticks(panel.xaxis, decades=np.log10(right / left))
        axes[0].set_yticks(range(len(labels)), labels)
        axes[0].set_ylim(len(labels) - 0.4, -0.6)
    return plot


def _plotted_slices(analysis: Analysis) -> pd.DataFrame:
    parts = []
    for pass_id, table in analysis.slices.items():
        table = table[table["metric"] == ("logits" if (table["metric"] == "logits").any() else "logprob")]
        if table.empty:
            continue
        broad = table[
            table["facet"].isin(PLOTTED_FACETS if pass_id == analysis.comparison.passes[0].pass_id else ["all"])
        ]
        broad = broad.assign(
            label=broad["slice"].str.replace(r"^(at|in|over) ", f"{analysis.names[pass_id]}: ", regex=True)
        )
        cases = table[table["facet"] == "case"]
        parts += [broad, cases.nlargest(1, "ratio").assign(label=f"{analysis.names[pass_id]}: worst case")]
    return pd.concat(parts) if parts else pd.DataFrame()


def error_by_position(result: Result) -> Plot | Table:
    if any(pass_.listed for analysis in result.analyses for pass_ in analysis.comparison.passes):
        return server.deltas(result)
    comparisons = _with_logits(result)
    if not comparisons or result.evidence.inputs.task == "classifier" or result.evidence.imported:
        return nothing("There is no error by position: that needs a row of logits for each token.")
    means = [
        (comparison.precision, comparison.positions["forward"][["kl", "kl_floor"]].mean()) for comparison in comparisons
    ]
    findings = [f"{figure(mean['kl'])} nats in {name} (floor {figure(mean['kl_floor'])})" for name, mean in means]
    with panels(f"The mean KL from the reference is {' and '.join(findings)}", len(comparisons), 3.7) as (plot, axes):
        for panel, comparison in zip(axes, comparisons, strict=True):
            table = comparison.positions["forward"]
            width = table["position"].max() // POSITION_BINS + 1
            bins = table.groupby(table["position"] // width)[["position", "kl", "kl_floor"]].mean()
            bottom = max(bins[["kl", "kl_floor"]].min().min(), bins["kl_floor"].min() * 1e-3) / 2
            panel.fill_between(
                bins["position"], bottom, comparison.limit**2 * bins["kl_floor"], label="within rounding", **BAND
            )
            panel.plot(bins["position"], bins["kl_floor"], color=COLOURS["stock"], linewidth=1, label="the floor")
            panel.plot(
                bins["position"],
                bins["kl"].clip(bottom),
                "o-",
                color=COLOURS["candidate"],
                markersize=3,
                linewidth=1,
                label="candidate",
            )
            panel.set(yscale="log", title=comparison.precision, xlabel="position (tokens)", ylabel="mean KL (nats)")
            panel.set_ylim(bottom=bottom)
    return plot
