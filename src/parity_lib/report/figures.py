"""The figures of a report. Where there is nothing to plot, each gives a sentence that says so."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from parity_lib.checks.result import Result
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.verdicts import count, figure
from parity_lib.report import server
from parity_lib.report.pages import Table
from parity_lib.report.tables import NO_QUESTIONS
from parity_lib.report.theme import BAND, COLOURS, Plot, panels

POSITION_BINS = 40
PLOTTED_FACETS = ("all", "positions", "vocabulary")


def nothing(sentence: str) -> Table:
    return Table(pd.DataFrame(), sentence)


def _with_logits(result: Result) -> list[RungAnalysis]:
    return [rung for rung in result.rungs if "forward" in rung.positions]


def slices(result: Result) -> Plot | Table:
    """Each broad slice's logit error as a multiple of the floor, and each pass's worst case."""
    tables = {rung: table for rung in result.rungs if len(table := _plotted_slices(rung))}
    if not tables:
        return nothing("The candidate showed tokens only, so there is no error to measure.")
    worst = [f"{figure(table['ratio'].max())} times the floor in {rung.precision}" for rung, table in tables.items()]
    labels = list(dict.fromkeys(label for table in tables.values() for label in table["label"]))
    title = f"In the worst of these slices, the error is {' and '.join(worst)}"
    with panels(title, len(tables), 1.7 + 0.24 * len(labels), sharey=True) as (plot, axes):
        for panel, (rung, table) in zip(axes, tables.items(), strict=True):
            rows = table["label"].map(labels.index)
            left = max(min(0.1, table["ratio"].min() / 2), 1e-3)
            right = 2 * max(rung.limit, table["ratio"].max())
            panel.axvspan(left, rung.limit, label="within rounding", **BAND)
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
            panel.set(xscale="log", xlim=(left, right), title=rung.precision, xlabel="error / floor")
            plain_ticks(panel.xaxis, decades=np.log10(right / left))
        axes[0].set_yticks(range(len(labels)), labels)
        axes[0].set_ylim(len(labels) - 0.4, -0.6)
    return plot


def _plotted_slices(rung: RungAnalysis) -> pd.DataFrame:
    parts = []
    for mode, table in rung.slices.items():
        table = table[table["metric"] == ("logits" if (table["metric"] == "logits").any() else "logprob")]
        if table.empty:
            continue
        broad = table[table["facet"].isin(PLOTTED_FACETS if mode == rung.rung.blocks[0].mode else ["all"])]
        broad = broad.assign(label=broad["slice"].str.replace(r"^(at|in|over) ", f"{rung.names[mode]}: ", regex=True))
        cases = table[table["facet"] == "case"]
        parts += [broad, cases.nlargest(1, "ratio").assign(label=f"{rung.names[mode]}: worst case")]
    return pd.concat(parts) if parts else pd.DataFrame()


def plain_ticks(axis: Any, decades: float) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,), numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}" if value < 1e6 else f"{value:.0e}"))
    axis.set_minor_formatter(NullFormatter())


def error_by_position(result: Result) -> Plot | Table:
    if result.evidence.server is not None:
        return server.deltas(result)
    rungs = _with_logits(result)
    if not rungs or result.evidence.inputs.task == "classifier" or result.evidence.imported:
        return nothing("There is no error by position: that needs a row of logits for each token.")
    means = [(rung.precision, rung.positions["forward"][["kl", "kl_floor"]].mean()) for rung in rungs]
    findings = [f"{figure(mean['kl'])} nats in {name} (floor {figure(mean['kl_floor'])})" for name, mean in means]
    with panels(f"The mean KL from the reference is {' and '.join(findings)}", len(rungs), 3.7) as (plot, axes):
        for panel, rung in zip(axes, rungs, strict=True):
            table = rung.positions["forward"]
            width = table["position"].max() // POSITION_BINS + 1
            bins = table.groupby(table["position"] // width)[["position", "kl", "kl_floor"]].mean()
            bottom = max(bins[["kl", "kl_floor"]].min().min(), bins["kl_floor"].min() * 1e-3) / 2
            panel.fill_between(
                bins["position"], bottom, rung.limit**2 * bins["kl_floor"], label="within rounding", **BAND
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
            panel.set(yscale="log", title=rung.precision, xlabel="position (tokens)", ylabel="mean KL (nats)")
            panel.set_ylim(bottom=bottom)
    return plot


def answer_deltas(result: Result) -> Plot | Table:
    """For each question, the largest change of an option's probability from the reference."""
    rungs = [rung for rung in result.rungs if len(rung.answers)]
    if not rungs:
        return nothing(NO_QUESTIONS)
    findings = [f"{figure(rung.answers['candidate_vs_reference'].max())} in {rung.precision}" for rung in rungs]
    title = f"Over {count(len(rungs[0].answers), 'question')}, a probability moved by at most {' and '.join(findings)}"
    with panels(title, len(rungs), 3.7) as (plot, axes):
        for panel, rung in zip(axes, rungs, strict=True):
            table = rung.answers.sort_values("kind", kind="stable", ignore_index=True)
            # A gap between two logits that is off by g moves a probability by at most g / 4.
            top, size = rung.ties.usual / 4, 36 if len(table) < 40 else 12
            bottom = max(min(table["candidate_vs_reference"].min(), top / 100) / 2, top * 1e-5)
            bottom = bottom if np.isfinite(bottom) else top / 100
            panel.axhspan(bottom, top, label="within its loss" if rung.lossy else "within rounding", **BAND)
            for path, marker, scale in (("stock", "s", 1.8), ("candidate", "o", 1.0)):
                if path == "candidate" or rung.precision != "float32":
                    deltas = table[f"{path}_vs_reference"].clip(bottom)
                    style = {
                        "color": COLOURS[path],
                        "marker": marker,
                        "s": scale * size,
                        "label": path,
                        "clip_on": False,
                    }
                    sns.scatterplot(x=table.index, y=deltas, ax=panel, legend=False, **style)
            middles = table.reset_index().groupby("kind")["index"]
            for edge in middles.min().iloc[1:]:
                panel.axvline(edge - 0.5, color="#bbbbbb", linewidth=1)
            panel.set_xticks(middles.mean(), middles.mean().index)
            panel.grid(axis="x", visible=False)
            panel.set(
                yscale="log",
                title=rung.precision,
                xlabel="questions, by type",
                ylabel="largest change of a probability",
            )
            panel.set(xlim=(-0.5, len(table) - 0.5), ylim=(bottom, None))
    return plot


def latency(result: Result) -> Plot | Table:
    if result.evidence.server is not None:
        return server.latency(result)
    timings = [timing for timing in result.evidence.timings if timing.depth is None and not timing.of_kernel]
    if not timings:
        return nothing("Latency was not measured: that needs both paths to take turns on one machine.")
    findings = [
        f"{figure(row.ratio)} times as long to {row.work} ({figure(row.low)} to {figure(row.high)})"
        for row in result.latency().itertuples()
    ]
    title = f"Against the stock path, the candidate takes {' and '.join(findings)}"
    with panels(title, len(timings), 2.6) as (plot, axes):
        for panel, timing in zip(axes, timings, strict=True):
            for path in ("stock", "candidate"):
                milliseconds = 1000 * np.array(getattr(timing, path))
                panel.barh(path, np.median(milliseconds), color=COLOURS[path], alpha=0.3, height=0.6)
                panel.plot(
                    milliseconds,
                    [path] * len(milliseconds),
                    "o",
                    color=COLOURS[path],
                    markersize=4,
                    label=f"{path}, each turn",
                )
            panel.set(title=timing.work, xlabel="milliseconds (bar: median)")
            panel.invert_yaxis()
    return plot
