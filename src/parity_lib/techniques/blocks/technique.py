"""How the check of blocks takes part in a run and in its verdict."""

from functools import partial
from typing import Any

from parity_lib.common.errors import EngineError, EngineLostError, ParityError
from parity_lib.common.privacy import publishable
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.technique import Judging
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.passes import ALONE, BATCH, FORWARD
from parity_lib.core.plugins import parse_engine
from parity_lib.core.verdicts import Check
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.scoring import Job
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.runtime.weights.loaded import differing_settings, read_settings
from parity_lib.techniques.blocks.checks import Judged, judged
from parity_lib.techniques.blocks.collect import ALTERED, collect, hand_over, handed_over, prepare
from parity_lib.techniques.blocks.constants import differing, measure_constants
from parity_lib.techniques.blocks.conventions import settle
from parity_lib.techniques.blocks.evidence import BLOCKS, Leads
from parity_lib.techniques.blocks.leads import explained_by
from parity_lib.techniques.blocks.measure import BlockMeasurement
from parity_lib.techniques.blocks.parameters import BlockParameters, BlockThresholds
from parity_lib.techniques.blocks.slices import all_clear, failing_blocks
from parity_lib.techniques.blocks.tables import blocks
from parity_lib.techniques.blocks.watch import is_visible

NOT_CHECKED = "Its blocks were not checked"
UNSEEN = "it does not run its tokens through a stack of torch or MLX layers that can be hooked"


class BlockCheck(LiveTechnique):
    order = 60
    parameters, thresholds = BlockParameters, BlockThresholds
    slots = (BLOCKS,)
    uses = ("faults",)
    tables = (blocks,)

    def begin(self, candidate: Candidate) -> None:
        if _wanted(candidate):
            prepare(candidate)

    def finish(self, candidate: Candidate) -> None:
        if not _wanted(candidate):
            return
        why, reference = None, parse_engine(candidate.settings.reference)
        try:
            if reference.kind != candidate.request.checkpoint.stock_engine.kind:
                why = "that needs the model's stock code as the reference"
            elif not any(candidate.run.find(each.id) for each in (FORWARD, ALONE, BATCH)):
                why = "that needs the forward pass or plain greedy decoding among the passes"
            elif candidate.worker.apply(is_visible) and (collected := collect(candidate)).seen:
                hand_over(candidate.run, collected)
            else:
                why = UNSEEN
        except EngineLostError:
            candidate.notes.append(f"{NOT_CHECKED}: its process ended before they were compared.")
            raise
        except EngineError as error:
            why = f"it failed with hooks on its blocks ({publishable(error)})"
        candidate.notes += [f"{NOT_CHECKED}: {why}."] if why else []

    def before_scoring(self, measurement: Measurement) -> None:
        collected = handed_over(measurement.run)
        if collected is None or measurement.whose == "unknown":
            return
        jobs: list[Job] = [read_settings]
        jobs += [partial(measure_constants, span=collected.short)] if collected.short else []
        own: list[Any] = []

        def suffices(work: BlockMeasurement) -> bool:
            """A setting or a tensor that differs is tested against a share of the floor, so it needs all of that."""
            has_leads = collected.tensors or differing_settings(own[0], collected.settings)
            return not has_leads and all_clear(work.blocks(), work.precision, BlockThresholds())

        precision = measurement.run.precision
        work = BlockMeasurement(collected.seen, measurement.reference, measurement.weights, precision, suffices)
        measurement.reference.waiting += [work.visit(work.exact, lambda: jobs, own.extend), *work.visits()]
        measurement.kept[self.name] = collected, work, own

    def measure(self, measurement: Measurement) -> None:
        if self.name not in measurement.kept:
            return
        collected, work, own = measurement.kept[self.name]
        try:
            found = settle(work)
            for watched, seen in zip(found.sequences, collected.seen, strict=True):
                watched.ids = list(seen.span.ids) if seen.case == ALTERED else []
            found.reproduces = collected.reproduces
            found.constants, found.constants_compared = differing(collected.constants, own[1] if own[1:] else [])
            found.leads = Leads(settings=differing_settings(own[0], collected.settings), tensors=collected.tensors)
            if not failing_blocks(found, work.precision, BlockThresholds()):
                found.leads.explained = explained_by(found.leads, collected, work)
            BLOCKS.put(measurement.comparison, found)
        except ParityError as error:
            measurement.notes.append(f"{NOT_CHECKED}: {publishable(error)}.")

    def read(self, evidence: Evidence, reading: Reading) -> None:
        reading.logic_checked |= {each.precision for each in judged(evidence) if each.vouches}

    def checks(self, judging: Judging) -> list[Check]:
        return [check for each in _counted(judging) for check in each.checks(judging.passing)]

    def limits(self, judging: Judging) -> list[str]:
        watched = [each.length for found in _counted(judging) if found.comparable for each in found.blocks.sequences]
        return [
            f"Blocks (attention, MLP, norms) were each checked on sequences of up to {max(watched):,} tokens."
            if watched
            else f"{NOT_CHECKED}."
        ]

    def notes(self, judging: Judging) -> list[str]:
        return list(dict.fromkeys(note for each in _counted(judging) for note in each.notes()))


def _wanted(candidate: Candidate) -> bool:
    settings = candidate.settings
    return BlockParameters.of(settings).blocks and not candidate.portable and settings.require != "identical"


def _counted(judging: Judging) -> list[Judged]:
    found = ((each.comparison, BLOCKS.of(each.comparison)) for each in judging.analyses)
    return [Judged(judging.evidence, comparison, each) for comparison, each in found if each]


TECHNIQUE = BlockCheck()
