"""The figures and tables of a grammar report."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from parity_lib.common.wording import count, figure
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Table, nothing
from parity_lib.display.theme import COLOURS, Plot, panels, sns
from parity_lib.techniques.grammar.checks import outcome, wrong_calls
from parity_lib.techniques.grammar.evidence import DECODED, MASKS, Ending, Masks

MOST_CASES = 24
LONGEST_LABEL = 24
LONGEST_GRAMMAR = 300
SMALLEST_MASS = 1e-6
MOST_OUTPUTS = 40


def _masks(result: Result) -> Masks:
    found = MASKS.of(result.evidence)
    assert found is not None
    return found


def _name(result: Result, case: int) -> str:
    return result.evidence.inputs.cases[case].id


def _label(result: Result, case: int) -> str:
    """A figure's fonts are Latin, and it would read a pair of dollar signs as mathematics."""
    name = _name(result, case)
    return name[:LONGEST_LABEL].replace("$", r"\$") if name.isascii() and name.isprintable() else f"case {case + 1}"


def _ending(ending: Ending | None) -> str:
    return "" if ending is None else {"cut": "cut by max_tokens"}.get(ending.state, ending.state)


def grammars(result: Result) -> Table:
    masks = _masks(result)
    rows = [
        {
            "cases": ", ".join(_name(result, track.case) for track in masks.of("alone") if track.grammar == number),
            "kind": grammar.kind,
            "text": (grammar.text[:LONGEST_GRAMMAR] + ("…" if len(grammar.text) > LONGEST_GRAMMAR else ""))
            or "any JSON",
        }
        for number, grammar in enumerate(masks.grammars)
    ]
    return Table(pd.DataFrame(rows))


def outputs(result: Result) -> Table:
    masks, rows = _masks(result), []
    for free, track in zip(masks.free, masks.of("alone"), strict=True):
        kind, shared = outcome(free, track)
        how = kind if kind in ("left alone", "failed") else f"{kind} at step {shared}"
        rows += [
            {"case": _name(result, free.case), "run": "unconstrained", "text": "".join(free.pieces)}
            | {"ending": _ending(free.ending), "outcome": ""},
            {"case": "", "run": "constrained", "text": track.text, "ending": _ending(track.ending), "outcome": how},
        ]
    return Table(pd.DataFrame(rows), most_rows=MOST_OUTPUTS)


def departures(result: Result) -> Table:
    rows = [
        {
            "case": _name(result, track.case),
            "step": index,
            "after": "".join(earlier.piece for earlier in track.steps[:index][-8:]),
            "reference": step.first_choice,
            "candidate": step.piece,
            "probability removed": step.removed,
        }
        for track in _masks(result).of("alone")
        for index, step in enumerate(track.steps)
        if step.forced
    ]
    return Table(pd.DataFrame(rows), "The mask never removed the model's top-1 token.", is_finding=True)


def trials(result: Result) -> Table:
    masks, rows = _masks(result), []
    for trial in masks.planned:
        tracks = masks.of(trial)
        steps = [track.calls.step for track in tracks]
        rows.append(
            {
                "trial": trial,
                "logits": "the model's" if trial in DECODED else "random",
                "rows": len(tracks),
                "unconstrained rows": sum(track.grammar is None for track in tracks),
                "calls": sum(map(len, steps)),
                "longest output": max((int(each.max(initial=0)) for each in steps), default=0),
                "rollbacks": sum(int((np.diff(each) <= 0).sum()) for each in steps),
                "wrong calls": sum(map(wrong_calls, tracks)),
                "exceptions": sum(track.failure is not None for track in tracks),
            }
        )
    return Table(pd.DataFrame(rows))


def mismatches(result: Result) -> Table:
    """The first wrong call of each trial."""
    masks = _masks(result)
    firsts = [next((track for track in masks.of(trial) if track.mismatch), None) for trial in masks.planned]
    rows = [
        {
            "trial": track.trial,
            "case": _name(result, track.case),
            "row": track.row,
            "step": wrong.step,
            "after": wrong.after,
            "wrongly allowed": " ".join(map(repr, wrong.opened)),
            "wrongly masked": " ".join(map(repr, wrong.closed)),
            "cause": wrong.cause or "",
        }
        for track in firsts
        if track and (wrong := track.mismatch)
    ]
    return Table(pd.DataFrame(rows), "No call had a wrong mask.")


def removed_mass(result: Result) -> Plot | Table:
    tracks = [track for track in _masks(result).of("alone") if track.steps][:MOST_CASES]
    if not tracks:
        return nothing("Nothing was decoded under a grammar.")
    mass = pd.DataFrame([pd.Series(step.removed for step in track.steps) for track in tracks]).to_numpy(float)
    forced = np.array(
        [(index, row) for row, each in enumerate(tracks) for index, step in enumerate(each.steps) if step.forced]
    )
    steps = int(np.isfinite(mass).sum())
    title = (
        f"The mask removed a median of {figure(100 * np.nanmedian(mass))}% of the model's probability, "
        f"and its top-1 token at {len(forced):,} of {count(steps, 'step')}"
    )
    with panels(title, 1, 0.9 + 0.22 * len(tracks)) as (plot, (panel,)):
        colours = sns.light_palette(COLOURS["candidate"], as_cmap=True)
        image = panel.imshow(np.maximum(mass, SMALLEST_MASS), colours, "log", vmin=SMALLEST_MASS, vmax=1, aspect="auto")
        plot.colorbar(image, label="probability removed", pad=0.01)
        panel.plot(*forced.reshape(-1, 2).T, "o", color="black", markersize=4, label="the top-1 token was masked")
        panel.set_yticks(range(len(tracks)), [_label(result, track.case) for track in tracks])
        panel.set(xlabel="output token")
        panel.grid(False)
    return plot


def accepted_share(result: Result) -> Plot:
    free = _masks(result).free
    accepted, total = sum(output.accepted for output in free), sum(len(output.tokens) for output in free)
    whole = sum(output.accepted == len(output.tokens) for output in free)
    title = (
        f"The grammars accept {accepted / total:.0%} of the {count(total, 'unconstrained token')}, "
        f"and {whole:,} of {count(len(free), 'unconstrained output')} in full"
    )
    shown = free[:MOST_CASES]
    shares, rows = np.array([output.accepted / len(output.tokens) for output in shown]), range(len(shown))
    with panels(title, 1, 0.7 + 0.22 * len(shown)) as (plot, (panel,)):
        panel.barh(rows, shares, color=COLOURS["stock"], label="accepted")
        rest = panel.barh(rows, 1 - shares, left=shares, color="#dddddd", label="forbidden, or after that")
        panel.bar_label(rest, [f"{output.accepted} of {len(output.tokens)}" for output in shown], padding=4)
        panel.set_yticks(rows, [_label(result, output.case) for output in shown])
        panel.set(
            xlabel="share of the output's tokens", xticks=[0, 0.5, 1], xlim=(0, 1.3), ylim=(len(shown) - 0.5, -0.5)
        )
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(False, axis="y")
    return plot
