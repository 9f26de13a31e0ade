"""How the added passes take part in a run and in its verdict."""

from collections.abc import Iterator

from parity_lib.core.checks.technique import Judging
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.techniques.coverage.evidence import LONG_ANSWERS, LONG_DECODING, LONG_FORWARD, PADDED, PLAN, WIDE
from parity_lib.techniques.coverage.limits import reach
from parity_lib.techniques.coverage.padding import allow_for_stock_padding
from parity_lib.techniques.coverage.parameters import CoverageParameters
from parity_lib.techniques.coverage.passes import beyond_the_workload
from parity_lib.techniques.coverage.plan import Wishes, with_added_cases
from parity_lib.workloads import Workload

QUICK = "This was a quick check, without the long prompts, wide batches and sampling of a full one."


class Coverage(LiveTechnique):
    order = 5
    parameters, recorded = CoverageParameters, True
    passes = (PADDED, WIDE, LONG_ANSWERS, LONG_FORWARD, LONG_DECODING)
    slots = (PLAN,)

    def prepare(self, workload: Workload, inputs: Inputs, settings: Settings) -> None:
        if inputs.task == "decision" or parse_engine(settings.candidate).kind == "recording":
            return
        given = CoverageParameters.of(settings)
        quick = (workload.name == "quick" or settings.only is not None) if given.quick is None else given.quick
        wishes = Wishes(quick, given.context, given.batch, settings.max_tokens, settings.seed)
        with open_worker(TORCH, "model") as worker:
            found = worker.apply(with_added_cases, inputs, workload, checkpoint_of(settings, "reference"), wishes)
        inputs.added, inputs.on_other_days = found.added, found.on_other_days
        PLAN.put(inputs, PLAN.of(found))
        for case in inputs.added if settings.require == "identical" else ():  # the bits of every row count
            case.rows, case.stride = [], 1

    def last_passes(self, settings: Settings) -> list[Pass]:
        return beyond_the_workload()

    def measure(self, measurement: Measurement) -> None:
        if pass_ := measurement.comparison.find(PADDED.id):
            allow_for_stock_padding(measurement, pass_)

    def limits(self, judging: Judging) -> Iterator[str]:
        if judging.analyses[0].comparison.passes and not judging.evidence.imported:
            yield from reach(judging.evidence, judging.analyses[0].comparison)

    def postscript(self, judging: Judging) -> str | None:
        plan = PLAN.of(judging.evidence.inputs)
        return QUICK if plan and plan.quick else None


TECHNIQUE = Coverage()
