"""Draw a sample from the candidate."""

import math
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Protocol

import numpy as np

from parity_lib.common.errors import EngineError, ParityError
from parity_lib.common.precision import PRECISIONS
from parity_lib.common.privacy import publishable
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import FEATURES, PENALTIES, Sampling
from parity_lib.core.passes import BATCH
from parity_lib.core.settings import Settings
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.lengths import crossing_id
from parity_lib.runtime.outputs import output_of, scores_path
from parity_lib.runtime.passes import Pass
from parity_lib.techniques.sampling.drafter import drafter_path, score_drafter
from parity_lib.techniques.sampling.evidence import SAMPLED
from parity_lib.techniques.sampling.parameters import SamplingParameters

SAMPLED_PROMPTS = 8


TWINS, TWIN_TOKENS = 3, 12


PROGRESS_STEPS = 20


class Generates(Protocol):
    """A worker, or a server's caller."""

    def generate(self, cases: list[SequenceOutput], sampling: Sampling, paths: list[Path]) -> list[SequenceOutput]: ...


def sampled_prompts(inputs: Inputs, cross: int | None) -> list[int]:
    """The shortest of each group of cases, and the shortest of those: every generation pays for its prompt again."""
    cases = [index for index, case in enumerate(inputs.cases) if case.decode]
    cases = [index for index in cases if inputs.cases[index].id != crossing_id(cross)] or cases
    shortest: dict[int, int] = {}
    for index in sorted(cases, key=lambda index: len(inputs.cases[index].ids)):
        shortest.setdefault(inputs.cases[index].group, index)
    return list(shortest.values())[:SAMPLED_PROMPTS]


def draw_sample(
    worker: Generates, prompts: list[int], sampling: Sampling, total: int, batched: bool, folder: Path, label: str
) -> PassOutput:
    """Draw `total` tokens from these cases in turn, alone and in batches, with a new seed for each call."""
    if not sampling.temperature:  # only a penalty is checked, and a second generation would repeat the first
        total = min(total, (1 + batched) * len(prompts) * sampling.max_tokens)
    batched = batched and not (sampling.temperature and _rows_share_a_seed(worker, prompts, sampling, folder))
    # A prompt comes twice running, so that even a small sample shows an engine that ignores the seed.
    turns = {1: cycle(case for case in prompts for _ in range(2)), BATCH.batch: cycle(prompts)}
    sizes, numbers = cycle(turns if batched else [1]), count()
    seeds = np.random.default_rng(sampling.seed)
    items: list[SequenceOutput] = []
    drawn = 0
    for goal in track(np.linspace(0, total, PROGRESS_STEPS + 1)[1:].tolist(), f"{label}: sampling"):
        while drawn < goal:
            size = next(sizes)
            asked = [
                SequenceOutput(case=case, number=next(numbers))
                for case in islice(turns[size], min(size, total - drawn))
            ]
            length = min(sampling.max_tokens, (total - drawn) // len(asked))
            call = replace(sampling, max_tokens=length, seed=int(seeds.integers(2**30)))
            found = worker.generate(asked, call, [scores_path(folder, SAMPLED.id, item.key) for item in asked])
            items += found
            drawn += sum(len(item.targets) for item in found)
    return output_of(SAMPLED, items, folder).model_copy(update={"sampling": sampling})


def _rows_share_a_seed(worker: Generates, prompts: list[int], sampling: Sampling, folder: Path) -> bool:
    """An engine may seed each row of a call alike. That is no fault, but such rows are not independent draws."""
    asked = [SequenceOutput(case=case) for case in islice(cycle(prompts), TWINS) for _ in range(2)]
    short = replace(sampling, max_tokens=min(sampling.max_tokens, TWIN_TOKENS))
    twins = worker.generate(asked, short, [folder / "twin.safetensors"] * len(asked))
    return sum(one.tokens == other.tokens for one, other in zip(twins[::2], twins[1::2], strict=True)) > TWINS / 2


def sample() -> Pass:
    """Draw `samples` tokens with the run's temperature and filters, if it has a temperature or a penalty."""
    return Pass(SAMPLED, run=_sample, rows=_rows)


def _rows(_: Inputs, settings: Settings) -> int:
    """A drafter's logits are the extra half."""
    given = SamplingParameters.of(settings)
    return 3 * given.samples // 2 if given.sampled else 0


def _sample(candidate: Candidate) -> PassOutput | None:
    given, inputs, asked = SamplingParameters.of(candidate.settings), candidate.inputs, candidate.run.asked
    if not (given.sampled and candidate.decodes):
        return None
    sampling = replace(
        given.applied(candidate.greedy, inputs.vocab_size),
        max_tokens=max(case.max_tokens or given.max_tokens for case in inputs.cases),
        seed=len(PRECISIONS) * given.seed + PRECISIONS.index(asked),
    )
    if lacking := sorted(sampling.active & FEATURES - candidate.loaded.features):
        raise ParityError(f"candidate: {lacking[0]} is not among its features; drop that parameter, or declare it")
    # A built-in engine is sure to sample again in float32, where the tests are sharper and its logic is judged.
    again = candidate.request.engine.kind != "function" and asked != "float32" and given.require != "identical"
    total, prompts = math.ceil(given.samples / (2 if again else 1)), sampled_prompts(inputs, given.cross)
    # Batches that go through another loop than single prompts would dilute the sample of the engine's own.
    batched, worker = candidate.loaded.one_loop, candidate.worker
    output = draw_sample(worker, prompts, sampling, total, batched, candidate.folder, candidate.label)
    if sampling.temperature and not sampling.active - PENALTIES.keys():
        candidate.notes.append(
            "The sampler's filters and their order were not checked in the large sample: set top_k and top_p."
        )
    try:
        if candidate.loaded.shows_drafter and not candidate.portable:
            for item in track(output.items, f"{candidate.label}: the drafter"):
                worker.apply(
                    score_drafter, item.span(inputs), inputs.vocab_size, drafter_path(candidate.folder, item.key)
                )
    except EngineError as error:
        candidate.notes.append(f"The drafter could not score the sample ({publishable(error)}).")
    return output
