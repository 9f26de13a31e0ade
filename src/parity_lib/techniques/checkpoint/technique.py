"""How a converted checkpoint takes part in a verdict."""

from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.technique import Judging, Technique
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.verdicts import Check
from parity_lib.techniques.checkpoint.checks import check_conversion, conversion_notes
from parity_lib.techniques.checkpoint.evidence import CONVERSION
from parity_lib.techniques.checkpoint.parameters import CheckpointParameters


class ConvertedCheckpoint(Technique):
    order = 60
    parameters = CheckpointParameters
    slots = (CONVERSION,)

    def read(self, evidence: Evidence, reading: Reading) -> None:
        if (conversion := CONVERSION.of(evidence)) and conversion.failure:
            reading.no_outputs = f"it could not be run ({conversion.failure})"

    def checks(self, judging: Judging) -> list[Check]:
        return check_conversion(judging.evidence, judging.passing, judging.checks)

    def notes(self, judging: Judging) -> list[str]:
        return conversion_notes(judging.evidence)


TECHNIQUE = ConvertedCheckpoint()
