"""The first screen of a report: the verdict and its cause, speed, agreement and coverage; then the notes and checks."""

from collections.abc import Mapping

import numpy as np

from parity_lib.common.wording import count, figure
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.answers import changed
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Html, checks_html, summary_html
from parity_lib.report.speed import speed


def summary(result: Result) -> Html:
    """What a reviewer asks first. A line for which the evidence has nothing is left out."""
    facts = {
        "Speed": speed(result),
        "Agreement": " ".join(filter(None, [*map(_agreement, result.analyses[:1]), _answers(result)])),
        "Coverage": " ".join(filter(None, [_workload(result), *result.limits])),
    }
    return Html(repr(result), summary_html(result.verdict, result.sentence, result.causes, facts))


def checks(result: Result) -> Html:
    """The notes, and every check, folded."""
    table = result.to_frame().rename(columns={"name": "check"})
    text = "\n".join([*result.notes, *(f"{each.name}: {each.verdict}: {each.reason}" for each in result.checks)])
    return Html(text, checks_html(table, result.notes, bool(result.analyses), folded=True))


def _agreement(analysis: Analysis) -> str:
    if analysis.quality is None:
        return ""
    pass_, found = analysis.quality
    table, where = analysis.positions[pass_.pass_id], f"({analysis.names[pass_.pass_id]}, {analysis.precision})"
    if not found["tokens"] or np.isnan(found["top1"]):
        if (forks := analysis.forks.get(pass_.pass_id)) is None:
            return ""
        agreeing = f"{len(table) - len(forks):,} of {count(len(table), 'greedy token')}"
        return f"{agreeing} are the reference's top-1 choice {where}."
    lossy = analysis.comparison.weights in ("candidate", "unknown")
    original = "the original model" if lossy else "the reference"
    over = " over the top logprobs" if pass_.listed and not (lossy and "kl" in table) else ""
    unit = "case" if analysis.evidence.inputs.task in ("classifier", "decision") else "position"
    broken = 0 if pass_.candidate is None else int((~pass_.candidate.usable).sum())
    return (
        f"Top-1 agreement with {original} is {_percent(found, 'top1')}, and mean KL{over} is {figure(found['kl'])} "
        f"nats, on {count(int(found['tokens']), unit)} {where}."
        + (f" That leaves out {count(broken, unit)} with NaN or infinite logits." if broken else "")
    )


def _percent(found: Mapping[str, float], name: str) -> str:
    """Rounded down, so that only full agreement reads as 100%."""
    value, low, high = (f"{np.floor(1000 * found[name + end] + 1e-9) / 10:g}" for end in ("", "_low", "_high"))
    return f"{value}% (95% CI {low}–{high}%)" if np.isfinite(found[f"{name}_low"]) else f"{value}%"


def _answers(result: Result) -> str:
    if not result.analyses or (answers := result.analyses[0].answers).empty:
        return ""
    text = f"The answer changed on {changed(answers):,} of {count(len(answers), 'question')}"
    broken = int(answers["candidate_vs_reference"].isna().sum())
    return f"{text}, counting {broken:,} that got NaN for probabilities." if broken else f"{text}."


def _workload(result: Result) -> str:
    inputs = result.evidence.inputs
    if not inputs.cases:
        return ""
    text = f'{count(len(inputs.cases), "case")} of the workload "{inputs.workload}"'
    if not result.analyses:
        return f"{text}."
    passes = result.analyses[0].comparison.passes
    ran = {item.case for pass_ in passes for item in pass_.items if item.case < len(inputs.cases)}
    if len(ran) < len(inputs.cases):
        text = f"{len(ran):,} of the {text}"
    precisions = " and ".join(each.precision for each in result.analyses)
    return f"{text} and {count(len(passes), 'kind')} of request, in {precisions}."
