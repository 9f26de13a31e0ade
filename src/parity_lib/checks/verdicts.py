"""The four verdicts, and the outcome of one check."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Verdict = Literal["identical", "equivalent", "inconclusive", "different"]
SEVERITY: tuple[Verdict, ...] = get_args(Verdict)
Finding = tuple[Verdict, str]
EXIT_CODES: dict[Verdict, int] = {"identical": 0, "equivalent": 0, "different": 1, "inconclusive": 3}
RULES = 2
"""Raised whenever the same evidence may get another verdict or other figures. A report that states none has 1."""


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    reason: str


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """With nothing checked, nothing is shown."""
    return max(verdicts, key=SEVERITY.index, default="inconclusive")


def because(checks: list[Check]) -> str:
    """The first of the worst checks, as a sentence."""
    check = max(checks, key=lambda check: SEVERITY.index(check.verdict))
    return f"{check.name[0].upper()}{check.name[1:]}: {check.reason}."


def passes(verdict: Verdict) -> bool:
    return EXIT_CODES[verdict] == 0


def figure(value: float) -> str:
    """Two or three significant digits, and no exponent for a large ratio."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e9 else f"{value:.{3 if value >= 1 else 2}g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
