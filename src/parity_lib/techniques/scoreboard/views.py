"""The figures and tables of a scoreboard."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from parity_lib.common.precision import Precision
from parity_lib.common.wording import count, figure
from parity_lib.core.checks.result import Result
from parity_lib.core.verdicts import is_pass, worst
from parity_lib.display.pages import Table, nothing
from parity_lib.display.theme import BAND, COLOURS, Plot, panels, plain_ticks
from parity_lib.techniques.scoreboard.checks import by_signature, caught, names, scored
from parity_lib.techniques.scoreboard.evidence import SCOREBOARD, Judged, Outcome, Scoreboard
from parity_lib.techniques.scoreboard.peer_rules import RULES, Rule

Objects = Callable[[Outcome, Precision], bool]
NO_FAULT = "No fault took effect."
SIXTEEN = "16 bits"


def _board(result: Result) -> Scoreboard:
    found = SCOREBOARD.of(result.evidence)
    assert found is not None
    return found


def _table(rows: Sequence[dict[str, Any]], if_empty: str) -> Table:
    return Table(pd.DataFrame(rows, dtype=object).fillna(""), if_empty, most_rows=None)


def _column(precision: Precision) -> str:
    return "float32" if precision == "float32" else SIXTEEN


def _ratios(outcome: Outcome) -> dict[str, Any]:
    ratios = {_column(precision): margin.ratio for precision, margin in outcome.margins.items()}
    return {f"error in {column}": ratios.get(column) for column in (SIXTEEN, "float32")}


def _tokens(outcome: Outcome, judged: Judged | None) -> int | None:
    return judged.tokens if judged and caught(outcome, judged) else None


def faults(result: Result) -> Table:
    rows = [
        {"fault": each.name, "verdict": each.judged.verdict, "tokens": _tokens(each, each.judged)}
        | {"in 16 bits alone": each.alone and each.alone.verdict, "tokens alone": _tokens(each, each.alone)}
        | {"that, sealed": each.sealed_alone and each.sealed_alone.verdict}
        | _ratios(each)
        | {"first seen by": (each.alone if caught(each, each.alone) and each.alone else each.judged).deciding.name}
        for each in scored(_board(result))[0]
        if each.judged
    ]
    return _table(rows, NO_FAULT)


def honest(result: Result) -> Table:
    rows = [
        {"difference": each.name, "verdict": each.judged.verdict}
        | {"in 16 bits alone": each.alone and each.alone.verdict}
        | _ratios(each)
        | {"signature share": each.alone and each.alone.signature}
        | {"why not": "" if is_pass(each.judged.verdict) else each.judged.deciding.reason}
        for each in scored(_board(result))[1]
        if each.judged
    ]
    table = _table(rows, "No honest difference took effect.")
    return table if any(row["why not"] for row in rows) else Table(table.frame.iloc[:, :-1], table.if_empty, None)


def effects(result: Result) -> Table:
    rows = [
        {
            "plant": each.name,
            "the candidate": _described(each),
            "against its control": each.effect or each.error or "no change",
        }
        for each in _board(result).planted
    ]
    return _table(rows, "Nothing was planted.")


def _described(outcome: Outcome) -> str:
    own = ", ".join(f"{name} = {value}" for name, value in outcome.parameters.items())
    return f"{outcome.about} ({own})" if own else outcome.about


def unfit(result: Result) -> Table:
    rows = [{"plant": each.name, "why not": each.unfit} for each in _board(result).outcomes if each.unfit]
    return _table(rows, "Every plant fits this model.")


def catches(result: Result) -> Plot | Table:
    """How many faults are caught as the workload grows."""
    planted = scored(_board(result))[0]
    if not planted:
        return nothing(NO_FAULT)
    views = {"with a float32 run": ([_tokens(each, each.judged) for each in planted], "candidate")}
    if alone := [_tokens(each, each.alone) for each in planted if each.alone]:
        views["in 16 bits alone"] = (alone, "stock")
    sizes = [tokens for each in planted if each.judged for tokens, _ in each.judged.growth]
    found = sorted(filter(None, views["with a float32 run"][0]))
    title = f"{len(found)} of {count(len(planted), 'fault')} are caught"
    title += f", at least half of those within {count(found[len(found) // 2], 'token')}" if found else ""
    with panels(title, 1, 3.6) as (plot, (panel,)):
        steps = np.unique([*sizes, 1.3 * max(sizes)])
        for label, (tokens, colour) in views.items():
            share = [100 * np.mean([(needed or np.inf) <= step for needed in tokens]) for step in steps]
            panel.step(steps, share, where="post", color=COLOURS[colour], label=f"{label} ({len(tokens)} faults)")
        panel.set(xscale="log", ylim=(0, 104), xlabel="tokens that the candidate ran", ylabel="faults caught (%)")
        plain_ticks(panel.xaxis, decades=np.log10(steps[-1] / steps[0]))
    return plot


def margins(result: Result) -> Plot | Table:
    """Where the limit could move to before a verdict changed."""
    planted, right = scored(_board(result))
    rows = [
        {"name": each.name, "honest": each.honest, "column": _column(precision)}
        | {"limit": result.evidence.thresholds.ratio[precision], "at": margin.needs if each.honest else margin.shown}
        for each in (*right, *planted)
        for precision, margin in each.margins.items()
    ]
    if not rows:
        return nothing("No plant showed logits, so there is no error to set beside the limit.")
    table = pd.DataFrame(rows).assign(at=lambda table: table["at"].clip(0.05, 1e7))
    labels = list(table.sort_values(["honest", "column", "at"], ascending=[False, True, True])["name"].unique())
    columns = dict(list(table.groupby("column")))
    with panels(_room(columns), len(columns), 1.8 + 0.19 * len(labels), sharey=True) as (plot, axes):
        for panel, (column, part) in zip(axes, columns.items(), strict=True):
            limit, left = part["limit"].min(), min(part["at"].min() / 1.5, 0.5)
            right_edge = 2 * max(limit, part["at"].max())
            panel.axvspan(left, limit, label="within the limit", **BAND)
            for is_honest, dots in part.groupby("honest"):
                label = "honest: the least limit that passes it" if is_honest else "fault: the most that catches it"
                colour = COLOURS["stock" if is_honest else "candidate"]
                panel.plot(
                    dots["at"],
                    dots["name"].map(labels.index),
                    "s" if is_honest else "o",
                    color=colour,
                    markersize=5,
                    label=label,
                )
            panel.set(xscale="log", xlim=(left, right_edge), title=column, xlabel="limit (multiples of the floor)")
            plain_ticks(panel.xaxis, decades=np.log10(right_edge / left))
        axes[0].set_yticks(range(len(labels)), labels)
        axes[0].set_ylim(len(labels) - 0.4, -0.6)
    return plot


def _room(columns: dict[str, pd.DataFrame]) -> str:
    parts = []
    for column, part in columns.items():
        needs, shown, limit = part[part["honest"]]["at"], part[~part["honest"]]["at"], part["limit"].min()
        said = [f"the honest paths need {figure(needs.max())}"] if len(needs) else []
        said += [f"{(shown > limit).sum()} of {count(len(shown), 'fault')} are over it"] if len(shown) else []
        parts.append(f"In {column} the limit is {figure(limit)}: {', and '.join(said)}.")
    return " ".join(parts)


def _ours(outcome: Outcome, precision: Precision) -> bool:
    """The peers have no third verdict, so `inconclusive` counts against parity both ways."""
    assert outcome.judged is not None
    own = worst(check.verdict for check in outcome.judged.checks if check.name.endswith(f"({precision})"))
    verdict = outcome.alone.verdict if outcome.alone and precision != "float32" else own
    return not is_pass(verdict) if outcome.honest else verdict == "different"


def _ours_unaided(outcome: Outcome, precision: Precision) -> bool:
    return _ours(outcome, precision) and (precision == "float32" or not by_signature(outcome))


def _theirs(rule: Rule, outcome: Outcome, precision: Precision) -> bool:
    return rule.objects(outcome.peers[precision], precision)


def _objected(objects: Objects, outcomes: Sequence[Outcome], column: str | None = None) -> list[Outcome]:
    """In that column's precision, or in either."""
    return [
        each
        for each in outcomes
        if any(objects(each, precision) for precision in each.peers if column in (None, _column(precision)))
    ]


def _share(objects: Objects, outcomes: Sequence[Outcome], column: str | None) -> str:
    """Of those that took effect there."""
    return f"{len(_objected(objects, outcomes, column))} of {len(_objected(lambda *_: True, outcomes, column))}"


def _in_the_logits(result: Result) -> tuple[list[Outcome], list[Outcome]]:
    planted, right = scored(_board(result))
    return [each for each in planted if each.peers], [each for each in right if each.peers]


def peers(result: Result) -> Table:
    planted, right = _in_the_logits(result)
    columns = sorted({_column(precision) for each in (*planted, *right) for precision in each.peers})
    rules: list[tuple[str, str, Objects]] = [
        ("parity", "every check of this precision passes", _ours),
        ("parity, no signatures", "the same, without knowing the suspects that are planted here", _ours_unaided),
    ]
    rules += [(rule.name, rule.wording, partial(_theirs, rule)) for rule in RULES]
    rows = [
        {"rule": name, "passes if": wording}
        | {
            f"{what} in {column or 'either'}": _share(objects, outcomes, column)
            for what, outcomes in (("caught", planted), ("false alarms", right))
            for column in (*columns, *([None] if len(columns) > 1 else []))
        }
        for name, wording, objects in rules
    ]
    return _table(rows if columns else [], "No plant changes the logits of a forward pass.")


def misses(result: Result) -> Table:
    """Each fault that parity missed at some precision, with the rules that objected there."""
    planted, right = _in_the_logits(result)
    rows = []
    for outcome, precision in ((each, precision) for each in planted for precision in each.peers):
        if not _ours(outcome, precision):
            objecting = [
                f"{rule.name} ({_share(partial(_theirs, rule), right, _column(precision))})"
                for rule in RULES
                if _theirs(rule, outcome, precision)
            ]
            rows.append(
                {"fault": outcome.name, "parity missed it in": precision}
                | {
                    "error": outcome.margins[precision].ratio,
                    "rules that object (their false alarms)": ", ".join(objecting) or "none",
                }
            )
    return _table(rows, "parity caught each of these faults at each precision." if planted else NO_FAULT)


def false_alarms(result: Result) -> Table:
    right = _in_the_logits(result)[1]
    rules: dict[str, Objects] = {"parity": _ours} | {rule.name: partial(_theirs, rule) for rule in RULES}
    rows = [{"rule": name, "objects to": names(_objected(objects, right)) or "none"} for name, objects in rules.items()]
    return _table(rows if right else [], "No honest difference changes the logits of a forward pass.")
