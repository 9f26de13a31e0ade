"""The figures and tables of speculative decoding. They show the precision that was asked for."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from parity_lib.checks.drafts import by_position, cycle_table, rates
from parity_lib.checks.identity import first_fork, unequal_cases
from parity_lib.checks.result import Result
from parity_lib.checks.verdicts import count, figure
from parity_lib.evidence.records import Block, Item, Mode
from parity_lib.report.pages import Table
from parity_lib.report.theme import COLOURS, Plot, panels

NO_DRAFTS = "The candidate showed no drafts."
NOT_TIMED = "Speculation was not timed: that needs drafts, and a candidate that runs on this machine."
KINDS: dict[Mode, tuple[str, dict[str, Any]]] = {
    "alone": ("greedy", {"color": COLOURS["candidate"]}),
    "sampled": ("sampled", {"color": "#E69F00"}),
}
MOST_CASES = 24
SHOWN_CHARACTERS = 60


def _cycles(result: Result) -> dict[Mode, pd.DataFrame]:
    tables = {mode: cycle_table(result.evidence, rung.rung.block(mode)) for rung in result.rungs[:1] for mode in KINDS}
    return {mode: table for mode, table in tables.items() if table["accepted"].any() or table["rejected"].any()}


def short_name(name: str) -> str:
    """A case's name as a tick. Dollar signs would turn it into mathematics."""
    plain = name.encode("ascii", "replace").decode()
    return (plain if len(plain) <= 24 else f"{plain[:21]}...").replace("$", r"\$")


def acceptance(result: Result) -> Plot | Table:
    """By the draft's position in its block, and by question."""
    cycles = _cycles(result)
    if not cycles:
        return Table(pd.DataFrame(), NO_DRAFTS)
    shares = [f"{rates(table)['acceptance']:.0%} when {KINDS[mode][0]}" for mode, table in cycles.items()]
    mode, table = next(iter(cycles.items()))
    cases = pd.DataFrame({case: rates(rows) for case, rows in table.groupby("case", sort=False)}).T.head(MOST_CASES)
    title = f"Of the drafts that were checked, the target accepted {' and '.join(shares)}"
    with panels(title, 2, max(3.6, 1.7 + 0.2 * len(cases))) as (plot, (left, right)):
        for kind, rows in cycles.items():
            name, style = KINDS[kind]
            positions = by_position(rows)
            left.plot(positions["position"], positions["acceptance"], "o-", label=name, clip_on=False, **style)
            for row in positions.itertuples():
                place = {"xytext": (0, 7 if kind == "alone" else -13), "textcoords": "offset points", "ha": "center"}
                left.annotate(f"of {row.checked:,}", (row.position, row.acceptance), fontsize=8, **place, **style)
        left.set(ylim=(0, 1.08), xlabel="position in the draft", ylabel="acceptance", title="by draft position")
        left.margins(x=0.1)
        left.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        left.yaxis.set_major_formatter(PercentFormatter(1))
        bars = right.barh(range(len(cases)), cases["acceptance"].fillna(0), alpha=0.6, **KINDS[mode][1])
        checked = [f"{row.accepted:.0f} of {row.accepted + row.rejected:.0f}" for row in cases.itertuples()]
        right.bar_label(bars, checked, padding=3, fontsize=8)
        right.set_yticks(range(len(cases)), map(short_name, cases.index))
        right.set(
            xlim=(0, 1.2), xticks=np.linspace(0, 1, 6), xlabel="acceptance", title=f"by question, {KINDS[mode][0]}"
        )
        right.xaxis.set_major_formatter(PercentFormatter(1))
        right.grid(axis="y", visible=False)
        right.invert_yaxis()
    return plot


def tokens_per_cycle(result: Result) -> Plot | Table:
    cycles = _cycles(result)
    if not cycles:
        return Table(pd.DataFrame(), NO_DRAFTS)
    means = [
        f"{figure(rates(table)['tokens per cycle'])} tokens when {KINDS[mode][0]}" for mode, table in cycles.items()
    ]
    with panels(f"One pass of the target gave {' and '.join(means)}", 1, 2.9) as (plot, (panel,)):
        width = 0.8 / len(cycles)
        for index, (mode, table) in enumerate(cycles.items()):
            shares, (name, style) = table["tokens"].value_counts(normalize=True), KINDS[mode]
            panel.bar(shares.index + (index + 0.5) * width - 0.4, shares, width, label=name, **style)
        panel.set(xlabel="tokens from one cycle", ylabel="share of cycles")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="x", visible=False)
    return plot


def latency(result: Result) -> Plot | Table:
    """Each timed question, plain and at the depth that was checked."""
    timings = {timing.depth: timing for timing in result.evidence.timings if timing.depth is not None}
    if not timings:
        return Table(pd.DataFrame(), NOT_TIMED)
    timing = timings.get(result.evidence.parameters["depth"], next(iter(timings.values())))
    row = result.speed_ups().set_index("depth").loc[timing.depth]
    title = f"At depth {timing.depth}, speculation is {_speed(row)} {timing.work}"
    with panels(title, 1, 1.7 + 0.3 * len(timing.cases)) as (plot, (panel,)):
        rows = np.arange(len(timing.cases))
        for shift, path, label in ((-0.2, "stock", "plain"), (0.2, "candidate", "speculative")):
            panel.barh(rows + shift, 1000 * np.array(getattr(timing, path)), 0.4, color=COLOURS[path], label=label)
        panel.set_yticks(rows, map(short_name, timing.cases))
        panel.set(xlabel="milliseconds a token, the prompt included")
        panel.grid(axis="y", visible=False)
        panel.invert_yaxis()
    return plot


def _speed(row: Any) -> str:
    return f"{figure(row['ratio'])} ({figure(row['low'])} to {figure(row['high'])}) times as fast as"


def speed_up(result: Result) -> Plot | Table:
    table = result.speed_ups()
    if table.empty:
        return Table(table, NOT_TIMED)
    best = table.loc[table["ratio"].idxmax()]
    which = "The best depth is" if len(table) > 1 else "Its depth is fixed at"
    gain = "" if best["low"] > 1 else ", which is a loss" if best["high"] < 1 else ", which shows no sure gain"
    with panels(f"{which} {best['depth']:.0f}: {_speed(best)} plain decoding{gain}", 1, 3.2) as (plot, (panel,)):
        panel.axhline(1, color=COLOURS["stock"], linewidth=1, label="plain")
        errors = [table["ratio"] - table["low"], table["high"] - table["ratio"]]
        panel.errorbar(
            table["depth"], table["ratio"], errors, fmt="o-", color=COLOURS["candidate"], label="speculative"
        )
        panel.plot(best["depth"], best["ratio"], "o", color="black", fillstyle="none", markersize=13, label="best")
        panel.set(xticks=table["depth"], xlabel="draft depth (tokens)", ylabel="speed-up", ylim=(0, None))
    return plot


def rates_by_pass(result: Result) -> Table:
    return Table(result.acceptance(), NO_DRAFTS)


def against_plain(result: Result) -> Table:
    """Each case's answer, and how it compares with plain decoding of one row."""
    rung = result.rungs[0].rung if result.rungs else None
    alone = rung and rung.block("alone")
    if not rung or not alone:
        return Table(pd.DataFrame(), "Nothing was decoded.")
    inputs, rows = result.evidence.inputs, {}
    for item in alone.items:
        span, text = item.span(inputs), "".join(item.pieces)
        rows[item.case] = {
            "case": inputs.cases[item.case].id,
            "positions": f"{span.start + 1:,} to {len(span.ids):,}",
            "text": text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 1]}…",
        }
    for column, block in (("alone", alone), ("in a batch", rung.block("batch"))):
        for item in block.items if block and block.stock_items else []:
            rows[item.case][column] = _likeness(item, block or alone, inputs.stop_ids)
    return Table(pd.DataFrame(rows.values()).fillna(""), most_rows=MOST_CASES)


def _likeness(item: Item, block: Block, stop_ids: list[int]) -> str:
    plain = next(other for other in block.stock_items or [] if other.case == item.case)
    if (step := first_fork(item, plain, stop_ids)) is not None:
        return f"forks after {count(step, 'token')}"
    numbers = item.digest is not None or (block.own_plain and item.logprobs is not None)
    return "same bits" if numbers and item.case not in unequal_cases(block, stop_ids) else "same tokens"
