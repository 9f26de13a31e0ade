"""The figures and tables of a server."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import PercentFormatter

from parity_lib.checks.result import Result
from parity_lib.checks.server import total_drafts
from parity_lib.checks.verdicts import count, figure
from parity_lib.evidence.records import Block, Mode, Recording
from parity_lib.evidence.served import LOADS, PHASES, Drafts
from parity_lib.report.pages import Table
from parity_lib.report.speculation import MOST_CASES, short_name
from parity_lib.report.theme import BAND, COLOURS, Plot, panels
from parity_lib.sampling import shared_length

NO_SERVER = "The candidate is not a server."
PASSES: dict[Mode, str] = {"alone": "cold", "warm": "warm", "batch": "concurrent", "sampled": "sampled"}
MARKERS = {"forward": ".", "alone": "o", "warm": "s", "batch": "^"}
FLOOR_BINS = 12


def probes(recording: Recording) -> Table:
    """What the trial requests showed."""
    if recording.server is None:
        return Table(pd.DataFrame(), NO_SERVER)
    probe = recording.server.probe
    top = f"the top {probe.alternatives}" if probe.alternatives else "the chosen token's" if probe.logprobs else "none"
    found = {
        "server": " ".join([recording.server.kind, *recording.side.environment.values()]),
        "log-probabilities": top,
        "takes token ids": probe.takes_ids,
        "scores a prompt": probe.scores_prompt,
        "shows its tokenization": probe.tokenizes,
        "can bypass its cache": probe.forces_cold,
        **{f"honours {name}": honoured for name, honoured in probe.honours.items()},
    }
    words = {name: ("yes" if value else "no") if isinstance(value, bool) else value for name, value in found.items()}
    return Table(pd.DataFrame(words.items(), columns=["probe", "finding"]), most_rows=None)


def deltas(result: Result) -> Plot | Table:
    """The error at each position for which the server gave numbers."""
    tables = {mode: table for rung in result.rungs[:1] for mode, table in rung.positions.items() if "told" in table}
    if not tables:
        return Table(pd.DataFrame(), "The server gave no log-probabilities, so there is no error to measure.")
    rung, metric = result.rungs[0], "logits" if any("logits" in table for table in tables.values()) else "logprob"
    told = pd.concat([table[table["told"]].assign(mode=mode) for mode, table in tables.items() if metric in table])
    error, floor = np.sqrt(told[metric]), np.sqrt(told[f"{metric}_floor"])
    title = (
        f"At {count(len(told), 'position')}, its log-probabilities are off by a median of {figure(error.median())} "
        f"nats and at most {figure(error.max())}; the median floor in {rung.precision} is {figure(floor.median())}"
    )
    bins = told.groupby(pd.qcut(told["position"], FLOOR_BINS, duplicates="drop"), observed=True)
    places, floors = bins["position"].median().tolist(), np.sqrt(bins[f"{metric}_floor"].mean()).to_numpy()
    places = np.array([0, *places, told["position"].max()]) + 1
    floors = np.pad(floors, 1, mode="edge") if len(floors) else np.full(2, floor.mean())
    bottom = max(min(error.min(), floor.min()) / 2, floor.median() * 1e-3)
    with panels(title, 1, 4.2) as (plot, (panel,)):
        panel.fill_between(places, bottom, rung.limit * floors, label="within rounding, on average", **BAND)
        panel.plot(places, floors, color=COLOURS["stock"], linewidth=1, label="the floor")
        for mode, rows in told.groupby("mode", sort=False):
            style = {"marker": MARKERS[mode], "color": COLOURS["candidate"], "markersize": 4.5, "alpha": 0.7}
            values = np.sqrt(rows[metric]).clip(bottom)
            fill = "full" if mode == "forward" else "none"
            panel.plot(rows["position"] + 1, values, linestyle="", fillstyle=fill, label=rung.names[mode], **style)
        panel.set(xscale="log", yscale="log", xlabel="tokens before the position", ylabel="error (nats)")
        panel.set_ylim(bottom=bottom)
        panel.xaxis.set_major_formatter("{x:,.0f}")
    return plot


def agreement(result: Result) -> Table:
    """The server against itself: the same prompt warm, or among others, and cold and alone."""
    rung = result.rungs[0].rung if result.rungs else None
    if rung is None or (cold := rung.block("alone")) is None:
        return Table(pd.DataFrame(), "Nothing was decoded.")
    first, rows = _by_case(cold), []
    for block in filter(None, [rung.block("warm"), rung.block("batch")]):
        pairs = [(answer, first[case]) for case, answer in _by_case(block).items() if case in first]
        moved = [abs(own[1] - its[1]) for one, other in pairs for own, its in _shared(one, other)]
        rows.append(
            {
                "against a cold request alone": PASSES[block.mode],
                "same prompts": len(pairs),
                "same tokens": sum(len(_shared(*pair)) == max(map(len, pair)) for pair in pairs),
                "largest change of a log-probability": max(filter(np.isfinite, moved), default="not shown"),
            }
        )
    return Table(pd.DataFrame(rows), "No prompt was sent twice.")


Answer = list[tuple[int, float]]


def _by_case(block: Block) -> dict[int, Answer]:
    """Each token with its log-probability, for the items whose prompt is their case as it is."""
    values = iter(block.listed.chosen.tolist() if block.listed else [np.nan] * len(block.told))
    answers = [(item, [(token, next(values)) for token in item.targets]) for item in block.items]
    return {item.case: answer for item, answer in answers if not item.lead}


def _shared(one: Answer, other: Answer) -> list[tuple[Any, Any]]:
    return list(zip(one, other, strict=False))[: shared_length(*([step[0] for step in each] for each in (one, other)))]


def acceptance(result: Result) -> Plot | Table:
    """By pass or, where the server counts that, by the draft's position in its block; and by case."""
    served = result.evidence.server
    if served is None or not (total := total_drafts(served)).drafted:
        return Table(pd.DataFrame(), "The server's counters show no drafts.")
    cases = result.evidence.inputs.cases
    by_case = [(short_name(cases[each.case].id), each.drafts) for each in served.exchanges if each.mode == "alone"]
    groups: dict[str, Sequence[tuple[str, Drafts | None]]] = {
        "by kind of request": [(name, total_drafts(served, mode)) for mode, name in PASSES.items()],
        "by position in the draft, of all cycles": [
            (str(place), Drafts(drafted=total.cycles or 0, accepted=accepted))
            for place, accepted in enumerate(total.by_position, 1)
        ],
        "by case, cold and alone": by_case[:MOST_CASES],
    }
    bars = {name: [(label, each) for label, each in rows if each and each.drafted] for name, rows in groups.items()}
    bars = {name: rows for name, rows in bars.items() if rows}
    title = (
        f"By its own counters, the server kept {total.accepted:,} of {count(total.drafted, 'draft')}, "
        f"or {total.accepted / total.drafted:.0%}"
    )
    with panels(title, len(bars), 1.9 + 0.22 * max(map(len, bars.values()))) as (plot, axes):
        for panel, (name, rows) in zip(axes, bars.items(), strict=True):
            shares = [each.accepted / each.drafted for _, each in rows]
            drawn = panel.barh(range(len(rows)), shares, color=COLOURS["candidate"], alpha=0.6, label="drafts kept")
            panel.bar_label(
                drawn, [f"{each.accepted:,} of {each.drafted:,}" for _, each in rows], padding=3, fontsize=8
            )
            panel.set_yticks(range(len(rows)), [label for label, _ in rows])
            panel.set(xlim=(0, 1.25), xticks=np.linspace(0, 1, 5), title=name)
            panel.xaxis.set_major_formatter(PercentFormatter(1))
            panel.grid(axis="y", visible=False)
            panel.invert_yaxis()
    return plot


def latency(result: Result) -> Plot | Table:
    """The time to the first token and for each later one: cold and alone, warm, and among concurrent requests."""
    timings = {timing.work: timing for timing in result.evidence.timings}
    times: dict[tuple[str, str], list[float]] = {}
    for phase, load in product(PHASES, LOADS):
        if timing := timings.get(f"{phase}, {load}"):
            times.setdefault((phase, "cold"), timing.stock)
            times[phase, load] = timing.candidate
    turns = [(*key, 1000 * seconds) for key, values in times.items() for seconds in values]
    if result.evidence.server is None or not turns:
        return Table(pd.DataFrame(), "Latency was not measured: that needs a live server that streams.")
    table = pd.DataFrame(turns, columns=["phase", "load", "milliseconds"])
    phases = dict(list(table.groupby("phase", sort=False)))
    cold = table[table["load"] == "cold"].groupby("phase", sort=False)["milliseconds"].median()
    findings = [f"{figure(value)} ms for {'the ' * (phase == PHASES[0])}{phase}" for phase, value in cold.items()]
    with panels(f"Cold and alone, it takes {' and '.join(findings)}", len(phases), 2.9) as (plot, axes):
        for panel, (phase, rows) in zip(axes, phases.items(), strict=True):
            where = {"data": rows, "x": "milliseconds", "y": "load", "color": COLOURS["candidate"], "ax": panel}
            sns.barplot(**where, estimator="median", errorbar=None, alpha=0.3, width=0.6)
            panel.plot(
                rows["milliseconds"], rows["load"], "o", color=COLOURS["candidate"], markersize=4, label="each turn"
            )
            panel.set(title=phase, xlabel="milliseconds (bar: median)", ylabel="")
    return plot


def latency_ratios(result: Result) -> Table:
    """Each time over that of a cold request alone, with a 95% interval from the paired turns."""
    found = result.latency().rename(columns={"stock": "cold (s)", "candidate": "this (s)"})
    return Table(found, "No turn was timed.")
