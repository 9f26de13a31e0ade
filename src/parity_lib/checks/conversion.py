"""The checks of a converted checkpoint, beside those of its outputs."""

from collections.abc import Sequence

from parity_lib.checks.verdicts import Check, Verdict
from parity_lib.evidence.records import Evidence


def check_conversion(evidence: Evidence, passing: Verdict, others: Sequence[Check] = ()) -> list[Check]:
    return []


def conversion_notes(evidence: Evidence) -> list[str]:
    return []
