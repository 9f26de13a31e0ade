"""How a grammar report gets its verdict."""

from collections.abc import Iterator

from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Judging, Speed, speed_against
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.settings import Settings
from parity_lib.core.slots import Slot
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.techniques.grammar.checks import judge_masks
from parity_lib.techniques.grammar.evidence import MASKS
from parity_lib.techniques.grammar.parameters import GrammarParameters, GrammarThresholds
from parity_lib.workloads.cases import Workload

HAS_GRAMMARS = Slot[bool]("has_grammars", bool, bool)
"""On the inputs of a workload whose cases name grammars."""


class Grammars(LiveTechnique):
    parameters, thresholds = GrammarParameters, GrammarThresholds
    slots = (MASKS,)

    def prepare(self, workload: Workload, inputs: Inputs, settings: Settings) -> None:
        if any(case.grammar or case.regex or case.ebnf for case in workload.cases):
            HAS_GRAMMARS.put(inputs, True)

    def judge(self, evidence: Evidence) -> Result | None:
        return judge_masks(evidence) if MASKS.of(evidence) else None

    def notes(self, judging: Judging) -> Iterator[str]:
        if HAS_GRAMMARS.of(judging.evidence.inputs):
            yield 'The cases\' "grammar", "regex" and "ebnf" were ignored: only the grammar notebook reads them.'

    def speed(self, result: Result, usual: list[Speed | str]) -> list[Speed | str]:
        """Its second timing is of the processor alone."""
        return [speed_against("unconstrained decoding", result, most=1)] if MASKS.of(result.evidence) else usual


TECHNIQUE = Grammars()
