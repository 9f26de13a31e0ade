"""Run a loaded engine over the workload: score it, decode from it alone, and decode from it in batches."""

import math
from dataclasses import replace
from pathlib import Path

from parity_lib.engines.session import Session
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import SCORING, Item, Mode, Section
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.trace import Trace
from parity_lib.progress import track
from parity_lib.sampling import Sampling

LARGEST_BATCH = 6
HOW = {"alone": "alone", "batch": "in batches", "plain": "without drafts"}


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
    if mode != "batch":
        return [[case] for case in cases]
    lengths = {case: inputs.cases[case].max_tokens for case in cases}
    alike = ([case for case in cases if lengths[case] == length] for length in dict.fromkeys(lengths.values()))
    return [batch for group in alike for batch in _dealt(inputs, group)] if len(cases) > 1 else []


def _dealt(inputs: Inputs, cases: list[int]) -> list[list[int]]:
    cases.sort(key=lambda case: len(inputs.cases[case].ids))
    count = math.ceil(len(cases) / LARGEST_BATCH)
    dealt = [cases[first::count] for first in range(count)]
    return [batch[1::2] + batch[::2][::-1] for batch in dealt]


def decode_all(session: Session, inputs: Inputs, mode: Mode, sampling: Sampling, folder: Path, label: str) -> Section:
    items: list[Item] = []
    for batch in track(batches(inputs, mode), f"{label}: decoding {HOW[mode]}"):
        asked = replace(sampling, max_tokens=inputs.cases[batch[0]].max_tokens or sampling.max_tokens)
        paths = [scores_path(folder, mode, case) for case in batch]
        items += session.generate([Item(case=case) for case in batch], asked, paths)
    return section_of(mode, items, folder)


def section_of(mode: Mode, items: list[Item], folder: Path) -> Section:
    items.sort(key=lambda item: item.key)
    if not items or any(item.digest is None for item in items):
        return Section(mode=mode, items=items, trace=None)
    traces = [Scores(scores_path(folder, mode, item.key)).trace for item in items]
    return Section(mode=mode, items=items, trace=Trace.join(traces))


def greedy(inputs: Inputs, max_tokens: int, seed: int, depth: int = 0) -> Sampling:
    return Sampling(max_tokens=max_tokens, seed=seed, stop_ids=tuple(inputs.stop_ids), depth=depth)
