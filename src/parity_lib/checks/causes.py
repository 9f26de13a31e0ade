"""What the diagnosis shows: faults under the floor, and the causes of a difference."""

from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.verdicts import Check, Verdict
from parity_lib.evidence.records import Evidence


def check_signatures(evidence: Evidence, analyses: list[RungAnalysis], passing: Verdict) -> list[Check]:
    return []


def causes(evidence: Evidence, analyses: list[RungAnalysis], checks: list[Check]) -> list[str]:
    return []


def diagnosis_notes(evidence: Evidence) -> list[str]:
    return []
