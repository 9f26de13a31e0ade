"""The verdict of a scoreboard."""

from parity_lib.checks.result import Result
from parity_lib.evidence.records import Evidence


def judge_scoreboard(evidence: Evidence) -> Result:
    return Result(evidence, "inconclusive", "Nothing was planted.", [], [], [])
