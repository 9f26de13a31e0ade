"""The hooks through which a technique takes part in a verdict. Each does nothing unless it is overridden."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.result import Result
from parity_lib.core.evidence.records import Evidence, PassComparison
from parity_lib.core.plugins import Plugin, plugins
from parity_lib.core.verdicts import Check, Finding, Verdict


@dataclass
class Judging:
    """A verdict in the making."""

    evidence: Evidence
    reading: Reading
    analyses: list[Analysis]
    checks: list[Check]
    """Those made so far."""
    passing: Verdict = "equivalent"
    """For a check that measures no distance and finds nothing amiss, so that it does not spoil an `identical`."""


@dataclass(frozen=True)
class Probed:
    """What a probe pass shows."""

    findings: list[Finding | None]
    summary: str | None = None
    """The reason for a pass. Empty where the requests could not have shown a fault, so that there is no check."""


@dataclass(frozen=True)
class Audit:
    """What `parity verify` learns of outcomes that the evidence only records."""

    contradictions: Sequence[str] = ()
    unchecked: Sequence[str] = ()


@dataclass(frozen=True)
class Speed:
    """The candidate's time over that of one baseline."""

    baseline: str
    ratios: Mapping[str, Mapping[str, Any]]
    """Each `ratio` with its interval in `low` and `high`, under words such as "to decode 6 tokens"."""


def speed_against(baseline: str, result: Result, most: int | None = None) -> Speed:
    """From the first `most` of the usual timings."""
    return Speed(baseline, {f"to {row['work']}": row for row in result.latency().to_dict("records")[:most]})


class Technique(Plugin):
    replaces: ClassVar[tuple[str, ...]] = ()
    """The techniques whose checks its own stand in for, where it took part."""
    files: ClassVar[Mapping[str, bool]] = {}
    """Those that `exports` may give, and whether each holds timings."""
    uses: ClassVar[tuple[str, ...]] = ()
    """Folders of the package whose code it runs without importing it."""

    def took_part(self, evidence: Evidence) -> bool:
        """Whether its code can have had a say in the verdict."""
        passes = [pass_ for comparison in evidence.comparisons for pass_ in comparison.passes]
        records = [evidence, *evidence.comparisons, *passes]
        own = {spec.id for spec in self.passes}
        has_data = any(slot.of(record) for slot in self.slots for record in records)
        return has_data or evidence.settings.sets(self) or any(pass_.pass_id in own for pass_ in passes)

    def judge(self, evidence: Evidence) -> Result | None:
        """The whole verdict, for evidence that compares no logits."""
        return None

    def read(self, evidence: Evidence, reading: Reading) -> None:
        """Change how the core reads this evidence."""

    def annotate(self, analysis: Analysis) -> None:
        """Add columns to the tables of one precision."""

    def first_checks(self, judging: Judging) -> Iterable[Check]:
        """Before those of the outputs. The first of the worst checks gives the verdict's sentence."""
        return ()

    def checks_at(self, analysis: Analysis, passing: Verdict) -> Iterable[Check]:
        """At one precision."""
        return ()

    def probe(self, analysis: Analysis, pass_: PassComparison) -> Probed | None:
        return None

    def checks(self, judging: Judging) -> Iterable[Check]:
        return ()

    def notes(self, judging: Judging) -> Iterable[str]:
        return ()

    def limits(self, judging: Judging) -> Iterable[str]:
        """How far the verdict reaches. These sentences stand right under it."""
        return ()

    def causes(self, judging: Judging) -> Iterable[str]:
        return ()

    def support(self, judging: Judging) -> str | None:
        """What a pass rests on, where no logit error was measured."""
        return None

    def postscript(self, judging: Judging) -> str | None:
        """A sentence that follows a passing verdict's."""
        return None

    def speed(self, result: Result, usual: list[Speed | str]) -> list[Speed | str]:
        """What the report says of speed: comparisons, or whole sentences. `usual` is what it would say without it."""
        return usual

    def audit(self, evidence: Evidence) -> Audit:
        return Audit()

    def exports(self, result: Result) -> Mapping[str, bytes]:
        """Files for other programs, by their place in the report's folder."""
        return {}


def techniques() -> list[Technique]:
    return [plugin for plugin in plugins() if isinstance(plugin, Technique)]


def judges_of(evidence: Evidence) -> list[Technique]:
    replaced = {name for each in techniques() if each.replaces and each.took_part(evidence) for name in each.replaces}
    return [technique for technique in techniques() if technique.name not in replaced]
