"""Run a loaded engine over the workload: score it, decode from it alone, and decode from it in batches."""

import math
from pathlib import Path

from parity_lib.engines.session import Session
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import SCORING, Item, Mode, Section
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.trace import Trace
from parity_lib.progress import track
from parity_lib.sampling import Sampling

LARGEST_BATCH = 6


def scores_path(folder: Path, mode: Mode, case: int) -> Path:
    return folder / f"{mode}-{case}.safetensors"


def scoring_modes(inputs: Inputs) -> tuple[Mode, ...]:
    """A lone action has the probability 1, whatever its logit."""
    return SCORING if inputs.actions > 1 else ("forward",)


def score_all(
    session: Session, inputs: Inputs, folder: Path, label: str, keep_logits: bool, mode: Mode = "forward"
) -> Section:
    session.forget()
    scores = []
    for case in track(range(len(inputs.cases)), f"{label}: scoring{' actions' * (mode == 'action')}"):
        session.score(inputs.span(case, mode == "action"), path := scores_path(folder, mode, case), None, keep_logits)
        scores.append(Scores(path))
    return Section(mode=mode, items=scored_items(inputs, scores), trace=Trace.join([score.trace for score in scores]))


def scored_items(inputs: Inputs, scores: list[Scores]) -> list[Item]:
    return [
        Item(case=case, digest=score.digest, missing_rows=score.missing_rows, row=inputs.span(case).row)
        for case, score in enumerate(scores)
    ]


def batches(inputs: Inputs, mode: Mode) -> list[list[int]]:
    """The cases of each call to `generate`. Every batch mixes lengths, and its longest is not its first or last row."""
    cases = [index for index, case in enumerate(inputs.cases) if case.decode]
    if mode == "alone":
        return [[case] for case in cases]
    if len(cases) < 2:
        return []
    cases.sort(key=lambda case: len(inputs.cases[case].ids))
    count = math.ceil(len(cases) / LARGEST_BATCH)
    dealt = [cases[first::count] for first in range(count)]
    return [batch[1::2] + batch[::2][::-1] for batch in dealt]


def decode_all(session: Session, inputs: Inputs, mode: Mode, sampling: Sampling, folder: Path, label: str) -> Section:
    items: list[Item] = []
    for batch in track(batches(inputs, mode), f"{label}: decoding {'alone' if mode == 'alone' else 'in batches'}"):
        items += session.generate(batch, sampling, [scores_path(folder, mode, case) for case in batch])
    items.sort(key=lambda item: item.case)
    if not items or any(item.digest is None for item in items):
        return Section(mode=mode, items=items, trace=None)
    traces = [Scores(scores_path(folder, mode, item.case)).trace for item in items]
    return Section(mode=mode, items=items, trace=Trace.join(traces))


def greedy(inputs: Inputs, max_tokens: int, seed: int) -> Sampling:
    return Sampling(max_tokens=max_tokens, seed=seed, stop_ids=tuple(inputs.stop_ids))
