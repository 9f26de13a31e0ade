"""Run a loaded engine over cases, and gather what it gives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.evidence.scores import Scores
from parity_lib.core.evidence.trace import Trace
from parity_lib.core.generation import Sampling
from parity_lib.core.passes import ACTION, FORWARD, PassId, PassSpec
from parity_lib.runtime.scoring import Scoring
from parity_lib.runtime.worker import Worker

WALK_TOKENS = 4096


def scores_path(folder: Path, pass_id: PassId, case: int) -> Path:
    return folder / f"{pass_id}-{case}.safetensors"


def scoring_passes(inputs: Inputs) -> tuple[PassSpec, ...]:
    """A lone action has the probability 1, whatever its logit."""
    return (FORWARD, ACTION) if inputs.actions > 1 else (FORWARD,)


def walks(scorings: list[Scoring], streamed: bool) -> list[list[Scoring]]:
    """Those of each call. A streamed model reads its weights once a call, and holds the activations of them all."""
    calls: list[list[Scoring]] = []
    room = 0
    for each in scorings:
        if not streamed or len(each.span.ids) > room:
            calls.append([])
            room = WALK_TOKENS
        calls[-1].append(each)
        room -= len(each.span.ids)
    return calls


def score_all(
    worker: Worker,
    inputs: Inputs,
    spec: PassSpec,
    folder: Path,
    label: str,
    keep_logits: bool,
    streamed: bool = False,
    cases: Sequence[int] = (),
) -> PassOutput:
    """The workload's cases, unless others are given."""
    worker.forget()
    cases = cases or range(len(inputs.cases))
    scorings = [Scoring(inputs.span(case, spec.action_head), scores_path(folder, spec.id, case)) for case in cases]
    for call in track(walks(scorings, streamed), f"{label}: scoring{' actions' if spec.action_head else ''}"):
        worker.score(call, keep_logits)
    scores = [Scores(each.path) for each in scorings]
    asked = [SequenceOutput(case=case, row=inputs.span(case).row) for case in cases]
    return PassOutput(spec=spec, items=scored_items(asked, scores), trace=Trace.join([each.trace for each in scores]))


def scored_items(asked: list[SequenceOutput], scores: list[Scores]) -> list[SequenceOutput]:
    pairs = zip(asked, scores, strict=True)
    return [item.model_copy(update={"digest": each.digest, "missing_rows": each.missing_rows}) for item, each in pairs]


def decodable(inputs: Inputs) -> list[SequenceOutput]:
    """A request for each case that is decoded from."""
    return [SequenceOutput(case=index) for index, case in enumerate(inputs.cases) if case.decode]


def calls_of(inputs: Inputs, items: list[SequenceOutput], size: int) -> list[list[SequenceOutput]]:
    """The requests of each call to `generate`. A batch mixes lengths, and its longest is not its first or last row."""
    if size == 1:
        return [[item] for item in items]
    if all(item.sampling for item in items):  # these have been in their calls before
        starts = [index for index, item in enumerate(items) if item.row == 0]
        return [items[start:end] for start, end in pairwise([*starts, len(items)])]
    calls = []
    for length in dict.fromkeys(inputs.case(item.case).max_tokens for item in items):
        alike = [item for item in items if inputs.case(item.case).max_tokens == length]
        alike.sort(key=lambda item: len(item.prompt(inputs)))
        count = math.ceil(len(alike) / size)
        calls += [batch[1::2] + batch[::2][::-1] for batch in (alike[first::count] for first in range(count))]
    return calls if len(items) > 1 else []


def batches(inputs: Inputs, size: int) -> list[list[int]]:
    """The cases of each call, where all are decoded."""
    return [[item.case for item in call] for call in calls_of(inputs, decodable(inputs), size)]


def decode_all(
    worker: Worker,
    inputs: Inputs,
    spec: PassSpec,
    asked: list[SequenceOutput],
    sampling: Sampling,
    folder: Path,
    label: str,
) -> PassOutput:
    items: list[SequenceOutput] = []
    for call in track(calls_of(inputs, asked, spec.batch), f"{label}: {spec.name}"):
        length = spec.max_tokens or inputs.case(call[0].case).max_tokens or sampling.max_tokens
        paths = [scores_path(folder, spec.id, item.key) for item in call]
        items += worker.generate(call, replace(sampling, max_tokens=length), paths)
    return output_of(spec, items, folder)


def output_of(spec: PassSpec, items: list[SequenceOutput], folder: Path) -> PassOutput:
    items.sort(key=lambda item: item.key)
    if not items or any(item.digest is None for item in items):
        return PassOutput(spec=spec, items=items, trace=None)
    traces = [Scores(scores_path(folder, spec.id, item.key)).trace for item in items]
    return PassOutput(spec=spec, items=items, trace=Trace.join(traces))


def greedy(inputs: Inputs, max_tokens: int, seed: int, depth: int = 0) -> Sampling:
    return Sampling(max_tokens=max_tokens, seed=seed, stop_ids=tuple(inputs.stop_ids), depth=depth)
