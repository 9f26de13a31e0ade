"""How a report over architectures gets its verdict."""

from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Audit, Technique
from parity_lib.core.evidence.records import Evidence
from parity_lib.techniques.architectures.checks import audit_survey, judge_survey
from parity_lib.techniques.architectures.evidence import SURVEY
from parity_lib.techniques.architectures.parameters import ArchitectureParameters
from parity_lib.techniques.architectures.tables import architectures


class Surveying(Technique):
    parameters = ArchitectureParameters
    slots = (SURVEY,)
    uses = ("faults", "miniatures", "techniques")
    tables = (architectures,)

    def judge(self, evidence: Evidence) -> Result | None:
        return judge_survey(evidence, survey) if (survey := SURVEY.of(evidence)) else None

    def audit(self, evidence: Evidence) -> Audit:
        return audit_survey(evidence, survey) if (survey := SURVEY.of(evidence)) else Audit()


TECHNIQUE = Surveying()
