"""The passes that speculation and sampling add: plain decoding, stop tokens inside a block, and a sample."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Protocol

import numpy as np

from parity_lib.collect.lengths import crossing_id
from parity_lib.collect.passes import LARGEST_BATCH, decode_all, scores_path, section_of
from parity_lib.engines.session import Session
from parity_lib.evidence.cycles import cycles_of, has_gaps, prefilled, uncounted
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Item, Section
from parity_lib.progress import track
from parity_lib.sampling import Sampling

MOST_STOPS = 8
SEARCHED_STOPS = 24
SAMPLED_PROMPTS = 8
TWINS, TWIN_TOKENS = 3, 12
PROGRESS_STEPS = 20


class Generates(Protocol):
    """A session, or a server's caller."""

    def generate(self, cases: list[Item], sampling: Sampling, paths: list[Path]) -> list[Item]: ...


def decode_plain(
    session: Session, inputs: Inputs, alone: Section, sampling: Sampling, folder: Path, label: str
) -> Section | None:
    """Each case alone with no drafts. None for a `generate` that drafts whatever `Sampling.depth` says."""
    plain = replace(sampling, depth=0)
    drafting = [item for item in alone.items if item.drafted]
    if not drafting:
        return None
    case = min(drafting, key=lambda item: len(inputs.cases[item.case].ids) + LARGEST_BATCH * len(item.tokens)).case
    trial = replace(plain, max_tokens=inputs.cases[case].max_tokens or plain.max_tokens)
    if session.generate([Item(case=case)], trial, [scores_path(folder, "plain", case)])[0].drafted:
        return None
    return decode_all(session, inputs, "plain", plain, folder, label)


def decode_stops(
    session: Session, inputs: Inputs, alone: Section, sampling: Sampling, folder: Path, label: str
) -> Section | None:
    """Decode again, with a token that was accepted inside a block made a stop token. Natural ones are too rare."""
    chosen = _searched_stops(alone.items) if has_gaps(alone.items) else _cheapest_stops(alone.items, inputs)
    items = []
    for asked in track(chosen, f"{label}: stop tokens inside a block"):
        assert asked.stop is not None
        left = (inputs.cases[asked.case].max_tokens or sampling.max_tokens) - len(asked.lead)
        stopping = replace(sampling, max_tokens=left, stop_ids=(*sampling.stop_ids, asked.stop))
        items += session.generate([asked], stopping, [scores_path(folder, "stop", asked.key)])
    return section_of("stop", items, folder) if items else None


def _cheapest_stops(items: list[Item], inputs: Inputs) -> list[Item]:
    """One accepted draft from each of several cases."""
    start, best = prefilled(items), []
    # An engine that never accepts a draft in its first cycle may take that token from the prefill, and from no block.
    earliest = int(not any(item.cycles[0][1] for item in items if item.cycles))
    for item in items:
        steps = (block.start + index for block in cycles_of(item, start) for index in range(block.accepted))
        found = [((step < earliest, bool(asked.lead), step), asked) for step, asked in _stops(item, steps, start)]
        best += sorted(found, key=lambda pair: pair[0])[:1]
    best.sort(key=lambda pair: (pair[0][:2], len(inputs.cases[pair[1].case].ids)))
    return [asked for _, asked in best[:MOST_STOPS]]


def _searched_stops(items: list[Item]) -> list[Item]:
    """Every step at which a case's longest block may lie, for the cases that leave the least doubt."""
    found: list[Item] = []
    for item in sorted(items, key=uncounted):
        block = max(cycles_of(item, 0), key=lambda block: block.accepted, default=None)
        if block and block.accepted and len(found) < SEARCHED_STOPS:
            steps = range(block.start, block.start + block.accepted + uncounted(item))
            found += [asked for _, asked in _stops(item, steps, 0)]
    return [asked.model_copy(update={"number": number}) for number, asked in enumerate(found)]


def _stops(item: Item, steps: Iterable[int], start: int) -> Iterator[tuple[int, Item]]:
    """The token at each of these steps that has another after it, made a stop, with the step at which it should come.

    An earlier copy of it would stop the generation first, so the text up to that copy is moved into the prompt. That
    may shift the blocks, and is the second choice.
    """
    for step in (step for step in steps if step < len(item.tokens) - 1):
        token = item.tokens[step]
        lead = max((index + 1 for index in range(step) if item.tokens[index] == token), default=0)
        if not lead or step - lead >= start:
            yield step - lead, Item(case=item.case, lead=item.tokens[:lead], stop=token)


def sampled_prompts(inputs: Inputs, cross: int | None) -> list[int]:
    """The shortest of each group of cases, and the shortest of those: every generation pays for its prompt again."""
    cases = [index for index, case in enumerate(inputs.cases) if case.decode]
    cases = [index for index in cases if inputs.cases[index].id != crossing_id(cross)] or cases
    shortest: dict[int, int] = {}
    for index in sorted(cases, key=lambda index: len(inputs.cases[index].ids)):
        shortest.setdefault(inputs.cases[index].group, index)
    return list(shortest.values())[:SAMPLED_PROMPTS]


def sample(
    session: Generates, prompts: list[int], sampling: Sampling, total: int, batched: bool, folder: Path, label: str
) -> Section:
    """Draw `total` tokens from these cases in turn, alone and in batches, with a new seed for each call."""
    batched = batched and not _rows_share_a_seed(session, prompts, sampling, folder)
    # A prompt comes twice running, so that even a small sample shows an engine that ignores the seed.
    turns = {1: cycle(case for case in prompts for _ in range(2)), LARGEST_BATCH: cycle(prompts)}
    sizes, numbers = cycle(turns if batched else [1]), count()
    seeds = np.random.default_rng(sampling.seed)
    items: list[Item] = []
    drawn = 0
    for goal in track(np.linspace(0, total, PROGRESS_STEPS + 1)[1:].tolist(), f"{label}: sampling"):
        while drawn < goal:
            size = next(sizes)
            asked = [Item(case=case, number=next(numbers)) for case in islice(turns[size], min(size, total - drawn))]
            length = min(sampling.max_tokens, (total - drawn) // len(asked))
            call = replace(sampling, max_tokens=length, seed=int(seeds.integers(2**30)))
            found = session.generate(asked, call, [scores_path(folder, "sampled", item.key) for item in asked])
            items += found
            drawn += sum(len(item.targets) for item in found)
    return section_of("sampled", items, folder).model_copy(update={"sampling": sampling})


def _rows_share_a_seed(session: Generates, prompts: list[int], sampling: Sampling, folder: Path) -> bool:
    """An engine may seed each row of a call alike. That is no fault, but such rows are not independent draws."""
    asked = [Item(case=case) for case in islice(cycle(prompts), TWINS) for _ in range(2)]
    short = replace(sampling, max_tokens=min(sampling.max_tokens, TWIN_TOKENS))
    twins = session.generate(asked, short, [folder / "twin.safetensors"] * len(asked))
    return sum(one.tokens == other.tokens for one, other in zip(twins[::2], twins[1::2], strict=True)) > TWINS / 2
