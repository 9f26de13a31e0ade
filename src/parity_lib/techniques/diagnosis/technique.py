"""How the search for a cause takes part in a verdict."""

from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.technique import Judging, Technique
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.verdicts import Check
from parity_lib.techniques.diagnosis.causes import causes, check_signatures, diagnosis_notes
from parity_lib.techniques.diagnosis.doubts import second_checks, shown_to_be_rounding
from parity_lib.techniques.diagnosis.evidence import DIAGNOSIS
from parity_lib.techniques.diagnosis.parameters import DiagnosisParameters, DiagnosisThresholds
from parity_lib.techniques.diagnosis.reproduction import reproduction


class Diagnosing(Technique):
    order = 70
    parameters, thresholds = DiagnosisParameters, DiagnosisThresholds
    slots = (DIAGNOSIS,)
    uses = ("faults",)
    tables = (reproduction,)

    def read(self, evidence: Evidence, reading: Reading) -> None:
        reading.only_rounding |= shown_to_be_rounding(evidence)

    def checks(self, judging: Judging) -> list[Check]:
        signatures = check_signatures(judging.evidence, judging.analyses, judging.passing)
        return [*second_checks(judging.evidence, judging.passing), *signatures]

    def notes(self, judging: Judging) -> list[str]:
        return diagnosis_notes(judging.evidence)

    def causes(self, judging: Judging) -> list[str]:
        return causes(judging.evidence, judging.analyses, judging.checks)


TECHNIQUE = Diagnosing()
