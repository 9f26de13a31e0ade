"""The figures and tables about a fast path's kernels."""

import numpy as np
import pandas as pd

from parity_lib.common.wording import count, figure
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Table, nothing
from parity_lib.display.theme import BAND, COLOURS, Plot, panels, plain_ticks
from parity_lib.techniques.kernels.checks import fault, ratio
from parity_lib.techniques.kernels.evidence import INVARIANCE, KERNEL_USE, TRIALS

SMALLEST_RATIO = 0.1
NONE_TRIED = "No kernel was tried by itself."


def calls(result: Result) -> Table:
    """Each kernel's calls in each pass over the workload."""
    columns = {
        f"{pass_.spec.name}, {comparison.precision}": use.calls.get(pass_.pass_id, {})
        for comparison in result.evidence.comparisons
        if (use := KERNEL_USE.of(comparison))
        for pass_ in comparison.passes
    }
    table = pd.DataFrame(columns).fillna(0).astype(int).rename_axis("kernel").reset_index()
    return Table(table, "No kernel ran.", most_rows=None)


def left_in_torch(result: Result) -> Table:
    uses = list(filter(None, map(KERNEL_USE.of, result.evidence.comparisons)))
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
        for trial in TRIALS.of(result.evidence)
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
    rows = [way.model_dump(exclude={"typical", "worst", "not_finite"}) for way in INVARIANCE.of(result.evidence)]
    return Table(pd.DataFrame(rows).rename(columns=names), "Batch invariance was not checked.", most_rows=None)
