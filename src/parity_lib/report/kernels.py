"""The figures and tables about a fast path's kernels."""

import numpy as np
import pandas as pd

from parity_lib.checks.kernels import fault, ratio
from parity_lib.checks.result import Result
from parity_lib.checks.rung import NAMES
from parity_lib.checks.verdicts import count, figure
from parity_lib.report.figures import nothing, plain_ticks
from parity_lib.report.pages import Table
from parity_lib.report.theme import BAND, COLOURS, Plot, panels

SMALLEST_RATIO = 0.1
NONE_TRIED = "No kernel was tried by itself."


def calls(result: Result) -> Table:
    """Each kernel's calls in each pass over the workload."""
    columns = {
        f"{NAMES[block.mode]}, {rung.precision}": rung.kernels.calls.get(block.mode, {})
        for rung in result.evidence.rungs
        if rung.kernels
        for block in rung.blocks
    }
    table = pd.DataFrame(columns).fillna(0).astype(int).rename_axis("kernel").reset_index()
    return Table(table, "No kernel ran.", most_rows=None)


def left_in_torch(result: Result) -> Table:
    uses = [rung.kernels for rung in result.evidence.rungs if rung.kernels]
    rows = {(module, ", ".join(names)): None for use in uses for module, names in use.left_in_torch.items()}
    empty = "No module was seen to compute in torch." if uses else "No kernel ran, so everything stayed where it was."
    return Table(pd.DataFrame(list(rows), columns=["module", "what torch computes there"]), empty, most_rows=None)


def trials(result: Result) -> pd.DataFrame:
    """Every kernel at every shape and precision, with its error as a multiple of the floor."""
    return pd.DataFrame(
        {
            "kernel": trial.name,
            "precision": trial.precision,
            "shape": " × ".join(map(str, shape.shape)),
            "times the floor": ratio(shape),
            "fault": fault(result.evidence, trial, shape),
        }
        for trial in result.evidence.trials
        for shape in trial.shapes
    )


def faults(result: Result) -> Table:
    table = trials(result)
    if table.empty:
        return nothing(NONE_TRIED)
    return Table(table.dropna(), f"None of the {count(len(table), 'trial')} shows a fault.")


def errors(result: Result) -> Plot | Table:
    table = trials(result)
    if table.empty:
        return nothing(NONE_TRIED)
    names, groups = list(table["kernel"].unique()), table.groupby("precision", sort=False)
    worst = [f"{figure(part['times the floor'].max())} times the floor in {name}" for name, part in groups]
    title = f"Against float64, a kernel's error is at most {' and '.join(worst)}"
    with panels(title, len(groups), 1.7 + 0.26 * len(names), sharey=True) as (plot, axes):
        for panel, (precision, part) in zip(axes, groups, strict=True):
            limit, ratios = result.evidence.thresholds.ratio[precision], part["times the floor"].clip(SMALLEST_RATIO)
            right, rows = 2 * max(limit, ratios.max()), part["kernel"].map(names.index)
            panel.axvspan(SMALLEST_RATIO, limit, label="within rounding", **BAND)
            panel.axvline(1, color=COLOURS["stock"], linewidth=1, label="the floor")
            for marker, label, shown in (
                ("o", "one shape", part["fault"].isna()),
                ("x", "a fault", part["fault"].notna()),
            ):
                if shown.any():
                    style = {"color": COLOURS["candidate"], "markersize": 5, "alpha": 0.7, "clip_on": False}
                    panel.plot(ratios[shown], rows[shown], marker, label=label, **style)
            panel.set(xscale="log", xlim=(SMALLEST_RATIO, right), title=precision, xlabel="error / floor")
            plain_ticks(panel.xaxis, decades=np.log10(right / SMALLEST_RATIO))
        axes[0].set_yticks(range(len(names)), names, parse_math=False)
        axes[0].set_ylim(len(names) - 0.4, -0.6)
    return plot


def invariance(result: Result) -> Table:
    names = {"way": "computed", "unequal": "rows with another bit", "largest": "largest change of a logit"}
    rows = [way.model_dump(exclude={"typical", "worst", "not_finite"}) for way in result.evidence.invariance]
    return Table(pd.DataFrame(rows).rename(columns=names), "Batch invariance was not checked.", most_rows=None)


def latency(result: Result) -> Plot | Table:
    table = result.latency(kernels=True)
    if table.empty:
        return nothing("No kernel was timed.")
    title = (
        f"Against torch, {(table['high'] < 1).sum()} of {count(len(table), 'kernel')} are faster and "
        f"{(table['low'] > 1).sum()} slower; for the rest, the interval holds 1"
    )
    with panels(title, 1, 1.6 + 0.26 * len(table)) as (plot, (panel,)):
        panel.axvline(1, color=COLOURS["stock"], linewidth=1, label="torch")
        panel.hlines(table.index, table["low"], table["high"], color=COLOURS["candidate"], linewidth=1)
        panel.plot(table["ratio"], table.index, "o", color=COLOURS["candidate"], markersize=5, label="kernel")
        panel.set(xscale="log", xlabel="time / torch's time", ylim=(len(table) - 0.4, -0.6))
        panel.set_yticks(table.index, table["work"], parse_math=False)
        plain_ticks(panel.xaxis, decades=np.ptp(np.log10(panel.get_xlim())))
    return plot
