"""How an entry ended, and the exit status of several."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel

from parity_lib.common.errors import COULD_NOT_RUN
from parity_lib.core.verdicts import EXIT_CODES, Verdict

PASSED, DIFFERENT, INCONCLUSIVE = (EXIT_CODES[name] for name in ("equivalent", "different", "inconclusive"))
BEST_TO_WORST = (PASSED, INCONCLUSIVE, DIFFERENT, COULD_NOT_RUN)


class Outcome(BaseModel):
    name: str
    expect: Verdict = "equivalent"
    verdict: Verdict | None = None
    sentence: str
    """The verdict's, or else why there is none."""
    trouble: str = "could not run"
    """Stands in for a verdict."""
    causes: list[str] = []
    limits: list[str] = []
    remark: str = ""
    skipped: bool = False

    @classmethod
    def of(cls, name: str, verdict: Mapping[str, Any], **more: Any) -> Self:
        """From the contents of verdict.json."""
        return cls(
            name=name,
            **{key: verdict[key] for key in ("verdict", "sentence", "causes")},
            limits=verdict.get("limits", []),
            **more,
        )

    @property
    def status(self) -> int:
        if self.verdict is None:
            return COULD_NOT_RUN
        if meets(self.verdict, self.expect):
            return PASSED
        return INCONCLUSIVE if self.verdict == "inconclusive" else DIFFERENT

    @property
    def label(self) -> str:
        if self.verdict is None or self.expect == "equivalent":
            return self.verdict or self.trouble
        return f"{self.verdict}, {'as expected' if self.status == PASSED else f'but {self.expect} was expected'}"

    def __str__(self) -> str:
        limits = [f"limits: {' '.join(self.limits)}"] if self.limits and self.verdict != "different" else []
        head = f"{self.name}: {self.label}{' (up to date)' if self.skipped else ''}: {self.sentence}"
        return "\n  ".join([head, *(f"cause: {cause}" for cause in self.causes), *limits])


def meets(verdict: Verdict, expect: Verdict) -> bool:
    return verdict == expect or (verdict, expect) == ("identical", "equivalent")


def worst_status(outcomes: Iterable[Outcome]) -> int:
    return max((outcome.status for outcome in outcomes), key=BEST_TO_WORST.index, default=COULD_NOT_RUN)


def tally(outcomes: Iterable[Outcome]) -> str:
    """Such as "2 of 5 as expected; 1 could not run; 2 different"."""
    ordered = sorted(outcomes, key=lambda outcome: -BEST_TO_WORST.index(outcome.status))
    failing = [outcome.label for outcome in ordered if outcome.status != PASSED]
    head = f"{len(ordered) - len(failing)} of {len(ordered)} as expected"
    return "; ".join([head, *(f"{failing.count(label)} {label}" for label in dict.fromkeys(failing))])
