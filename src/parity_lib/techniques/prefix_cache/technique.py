"""How a reused cache takes part in a run and in its verdict."""

from collections.abc import Callable
from typing import ClassVar

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import public_name
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Judging, Probed, Speed, speed_against
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, PassComparison, Timing
from parity_lib.core.passes import FORWARD
from parity_lib.core.settings import Settings
from parity_lib.core.verdicts import Check
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.techniques.prefix_cache.checks import check_reuse, own_receipts, reuse_notes
from parity_lib.techniques.prefix_cache.evidence import BASELINE, REUSE, REUSING, SEEDED, SWITCHED, WARM
from parity_lib.techniques.prefix_cache.measure import pair_with_recomputed, time_reuse, with_floor
from parity_lib.techniques.prefix_cache.parameters import CacheParameters
from parity_lib.techniques.prefix_cache.passes import forward_for_a_function, reuse_prefixes
from parity_lib.techniques.prefix_cache.receipt_files import load_receipts, receipts_file
from parity_lib.workloads.cases import Workload

RECEIPTS_FILE = "evidence/receipts.jsonl"


class PrefixCache(LiveTechnique):
    order = 40
    parameters, recorded = CacheParameters, True
    passes = REUSING
    slots = (REUSE, BASELINE)
    files: ClassVar = {RECEIPTS_FILE: True}

    def prepare(self, workload: Workload, inputs: Inputs, settings: Settings) -> None:
        if baseline := CacheParameters.of(settings).baseline:
            load_receipts(baseline)

    def plan(self, passes: list[Pass], settings: Settings) -> list[Pass]:
        """Its requests take the place of the greedy passes."""
        given = CacheParameters.of(settings)
        if not given.caching:
            _refuse_baseline(given)
            return passes
        return [forward_for_a_function(), reuse_prefixes(), *(each for each in passes if each.spec.kind == "sampled")]

    def measure(self, measurement: Measurement) -> None:
        if found := REUSE.of(measurement.run):
            comparison = measurement.comparison
            REUSE.put(comparison, with_floor(found, measurement.reference, comparison.precision))
            pair_with_recomputed(comparison.passes, measurement.run, found)

    def conclude(self, evidence: Evidence, reference: Reference, settings: Settings) -> None:
        """The receipts are those that are named now, whatever a recording was made with."""
        given = CacheParameters.of(settings)
        if not CacheParameters.of(evidence.settings).caching:
            _refuse_baseline(given)
        evidence.parameters["baseline"] = given.baseline and public_name(given.baseline)
        if given.baseline:
            BASELINE.put(evidence, load_receipts(given.baseline))

    def time(self, evidence: Evidence, settings: Settings, usual: Callable[[], list[Timing]]) -> list[Timing]:
        return time_reuse(evidence, settings) if CacheParameters.of(evidence.settings).caching else usual()

    def read(self, evidence: Evidence, reading: Reading) -> None:
        if any(map(REUSE.of, evidence.comparisons)):
            reading.qualify("with its cache")
            reading.yardstick, reading.another_path_ran = WARM.bitwise_against, True
            reading.gaps[FORWARD.id] = None

    def probe(self, analysis: Analysis, pass_: PassComparison) -> Probed | None:
        """No summary, and so no pass, where the requests could not have shown a fault."""
        found = REUSE.of(analysis.comparison)
        if pass_.pass_id == SEEDED.id:
            return Probed([], "" if analysis.slices[SEEDED.id].empty else None)
        if pass_.pass_id == SWITCHED.id and not (found and found.switched):
            return Probed([analysis.defect(pass_)], "")
        return None

    def checks(self, judging: Judging) -> list[Check]:
        return check_reuse(judging.evidence, judging.analyses, judging.passing)

    def notes(self, judging: Judging) -> list[str]:
        return reuse_notes(judging.analyses)

    def speed(self, result: Result, usual: list[Speed | str]) -> list[Speed | str]:
        caching = CacheParameters.of(result.evidence.settings).caching
        return [speed_against("an empty cache", result)] if caching else usual

    def exports(self, result: Result) -> dict[str, bytes]:
        receipts = own_receipts(result.evidence, result.analyses)
        return {RECEIPTS_FILE: receipts_file(receipts)} if receipts else {}


def _refuse_baseline(given: CacheParameters) -> None:
    if given.baseline is not None:
        raise ParityError('"baseline" pins the receipts of a cache; set caching to true')


TECHNIQUE = PrefixCache()
