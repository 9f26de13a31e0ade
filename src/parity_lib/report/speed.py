"""Faster or slower, and by how much, in words."""

from collections.abc import Mapping
from typing import Any

from parity_lib.common.wording import figure
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Speed, judges_of, speed_against


def faster_or_slower(timing: Mapping[str, Any]) -> str:
    """From the `ratio` of the candidate's time to its baseline's, and that ratio's interval in `low` and `high`."""
    ratio, low, high = (timing[name] for name in ("ratio", "low", "high"))
    if high < 1:
        return f"{figure(1 / ratio)}× faster (95% CI {figure(1 / high)}–{figure(1 / low)})"
    if low > 1:
        return f"{figure(ratio)}× slower (95% CI {figure(low)}–{figure(high)})"
    return f"no clear difference ({figure(1 / high)}–{figure(1 / low)}× the speed)"


def speed(result: Result) -> str:
    """Every timing of the whole path. Empty for a report that compares no outputs and times nothing."""
    parts: list[Speed | str] = [speed_against(f"stock {result.evidence.reference.engine}", result)]
    for technique in judges_of(result.evidence):
        parts = technique.speed(result, parts)
    sentences = (_worded(part) if isinstance(part, Speed) else part for part in parts)
    return " ".join(filter(None, sentences)) or ("Not measured." if result.analyses else "")


def _worded(speed: Speed) -> str:
    findings = " and ".join(f"{faster_or_slower(timing)} {words}" for words, timing in speed.ratios.items())
    return f"Against {speed.baseline}: {findings}." if findings else ""
