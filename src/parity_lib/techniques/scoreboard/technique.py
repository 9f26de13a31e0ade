"""How a scoreboard gets its verdict."""

from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Audit, Technique
from parity_lib.core.evidence.records import Evidence
from parity_lib.techniques.scoreboard.audit import contradictions, unrecomputed
from parity_lib.techniques.scoreboard.checks import judge_scoreboard
from parity_lib.techniques.scoreboard.evidence import SCOREBOARD
from parity_lib.techniques.scoreboard.parameters import ScoreboardParameters, ScoreboardThresholds


class Scoring(Technique):
    parameters, thresholds = ScoreboardParameters, ScoreboardThresholds
    slots = (SCOREBOARD,)
    uses = ("faults", "techniques")

    def judge(self, evidence: Evidence) -> Result | None:
        return judge_scoreboard(evidence) if SCOREBOARD.of(evidence) else None

    def audit(self, evidence: Evidence) -> Audit:
        if (board := SCOREBOARD.of(evidence)) is None:
            return Audit()
        return Audit(list(contradictions(board, evidence.thresholds)), unrecomputed(board, evidence.thresholds))


TECHNIQUE = Scoring()
