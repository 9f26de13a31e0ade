"""Padded batches, for an encoder or a classifier."""

from dataclasses import replace
from itertools import cycle, islice

from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassComparison, PassOutput, SequenceOutput
from parity_lib.core.evidence.scores import Scores
from parity_lib.core.evidence.trace import Errors
from parity_lib.core.settings import Settings
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.outputs import output_of, scored_items, scores_path
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.scoring import Scoring
from parity_lib.techniques.coverage.evidence import PADDED, SHORTEST, plan_of

PADDED_TOKENS = 512


def padded_batches() -> Pass:
    """For an encoder or a classifier: score the workload's cases again, padded to one length."""

    def rows(inputs: Inputs, _: Settings) -> int:
        return sum(len(inputs.positions(inputs.span(case))) for batch in _padded_cases(inputs) for case in batch)

    return Pass(PADDED, run=_score_padded, rows=rows)


def _padded_cases(inputs: Inputs) -> list[list[int]]:
    """A wide batch of the shorter cases, and a narrow one in which a short case is mostly padding."""
    plan = plan_of(inputs)
    if inputs.task not in ("masked", "classifier") or plan.batch < 2 or plan.pad is None:
        return []
    cases = sorted(range(len(inputs.cases)), key=lambda case: len(inputs.cases[case].ids))
    cases = [case for case in cases if len(inputs.cases[case].ids) <= PADDED_TOKENS] or cases[:1]
    wide = list(islice(cycle(cases[: (len(cases) + 1) // 2]), plan.batch))
    return [wide[1::2] + wide[::2], [*inputs.added_of(SHORTEST), cases[-1], cases[0]][: plan.batch]]


def _score_padded(candidate: Candidate) -> PassOutput | None:
    inputs, pad = candidate.inputs, plan_of(candidate.inputs).pad
    if not candidate.loaded.pads or pad is None:
        return None
    items: list[SequenceOutput] = []
    for batch in track(_padded_cases(inputs), f"{candidate.label}: {PADDED.name}"):
        asked = [SequenceOutput(case=case, row=row, number=len(items) + row) for row, case in enumerate(batch)]
        scorings = [Scoring(item.span(inputs), scores_path(candidate.folder, PADDED.id, item.key)) for item in asked]
        candidate.worker.score_padded(scorings, pad)
        items += scored_items(asked, [Scores(each.path) for each in scorings])
    return output_of(PADDED, items, candidate.folder)


def allow_for_stock_padding(measurement: Measurement, pass_: PassComparison) -> None:
    """Some models' own code lets the padding through, as a convolution does. So that is part of the floor."""
    reference, inputs, exact = measurement.reference, measurement.inputs, iter(measurement.exact[pass_.pass_id])
    request = replace(reference.request(measurement.run.precision, measurement.weights), engine=reference.plain)
    errors = []
    with reference.open(request) as (worker, loaded):
        if (pad := plan_of(inputs).pad) is None or not loaded.pads:
            return
        for batch in _padded_cases(inputs):
            paths = [scores_path(reference.scratch.path, PADDED.id, row) for row in range(len(batch))]
            worker.score_padded(
                [Scoring(inputs.span(case), path) for case, path in zip(batch, paths, strict=True)], pad
            )
            errors += [Scores(path).against(next(exact)) for path in paths]
    pass_.floor = Errors.largest([pass_.floor, Errors.join(errors)])
