"""The passes of speculative decoding."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.passes import ALONE, BATCH, FORWARD
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.outputs import decodable, output_of, scores_path
from parity_lib.runtime.passes import Pass, decode
from parity_lib.techniques.speculative.cycles import cycles_of, has_gaps, prefilled, uncounted
from parity_lib.techniques.speculative.evidence import LOOP_ALONE, PLAIN, STOP

MOST_STOPS = 8
SEARCHED_STOPS = 24


def forward_unless_driven() -> Pass:
    """The forward pass, unless parity drives the speculation, where each decoding step shows its logits already."""

    def run(candidate: Candidate) -> PassOutput | None:
        steps_suffice = LOOP_ALONE in candidate.loaded.details and candidate.decodes and not candidate.lossy
        return None if steps_suffice else candidate.score(FORWARD)

    return Pass(FORWARD, run=run)


def speculate(batch: int = 1) -> Pass:
    """Decode greedily with drafts. With this pass, a candidate that does not speculate cannot pass."""
    return replace(decode(batch), sets={"speculative": True})


def without_drafts() -> Pass:
    """Each case alone with no drafts, for speculation to equal. List it after the passes that speculate."""
    return Pass(PLAIN, run=_decode_plain)


def stop_in_a_block() -> Pass:
    """Decode again, with a token that was accepted inside a block made a stop token. Natural ones are too rare."""
    return Pass(STOP, run=_decode_stops, rows=lambda *_: 0)


def _decode_plain(candidate: Candidate) -> PassOutput | None:
    """None for a `generate` that drafts whatever `Sampling.depth` says."""
    inputs, alone, plain = candidate.inputs, candidate.run.find(ALONE.id), replace(candidate.greedy, depth=0)
    drafting = [item for item in alone.items if item.drafted] if alone and candidate.greedy.depth else []
    if not drafting:
        return None
    if LOOP_ALONE not in candidate.loaded.details:  # where parity drives the speculation, the depth is obeyed
        case = min(drafting, key=lambda item: len(inputs.case(item.case).ids) + BATCH.batch * len(item.tokens)).case
        trial = replace(plain, max_tokens=inputs.cases[case].max_tokens or plain.max_tokens)
        path = scores_path(candidate.folder, PLAIN.id, case)
        if candidate.worker.generate([SequenceOutput(case=case)], trial, [path])[0].drafted:
            return None
    return candidate.decode(PLAIN, decodable(inputs), plain)


def _decode_stops(candidate: Candidate) -> PassOutput | None:
    inputs, sampling, items = candidate.inputs, candidate.greedy, []
    if (alone := candidate.run.find(ALONE.id)) is None:
        return None
    chosen = _searched_stops(alone.items) if has_gaps(alone.items) else _cheapest_stops(alone.items, inputs)
    for asked in track(chosen, f"{candidate.label}: {STOP.name}"):
        assert asked.stop is not None
        left = (inputs.cases[asked.case].max_tokens or sampling.max_tokens) - len(asked.lead)
        stopping = replace(sampling, max_tokens=left, stop_ids=(*sampling.stop_ids, asked.stop))
        items += candidate.worker.generate([asked], stopping, [scores_path(candidate.folder, STOP.id, asked.key)])
    return output_of(STOP, items, candidate.folder) if items else None


def _cheapest_stops(items: list[SequenceOutput], inputs: Inputs) -> list[SequenceOutput]:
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


def _searched_stops(items: list[SequenceOutput]) -> list[SequenceOutput]:
    """Every step at which a case's longest block may lie, for the cases that leave the least doubt."""
    found: list[SequenceOutput] = []
    for item in sorted(items, key=uncounted):
        block = max(cycles_of(item, 0), key=lambda block: block.accepted, default=None)
        if block and block.accepted and len(found) < SEARCHED_STOPS:
            steps = range(block.start, block.start + block.accepted + uncounted(item))
            found += [asked for _, asked in _stops(item, steps, 0)]
    return [asked.model_copy(update={"number": number}) for number, asked in enumerate(found)]


def _stops(item: SequenceOutput, steps: Iterable[int], start: int) -> Iterator[tuple[int, SequenceOutput]]:
    """The token at each of these steps that has another after it, made a stop, with the step at which it should come.

    An earlier copy of it would stop the generation first, so the text up to that copy is moved into the prompt. That
    may shift the blocks, and is the second choice.
    """
    for step in (step for step in steps if step < len(item.tokens) - 1):
        token = item.tokens[step]
        lead = max((index + 1 for index in range(step) if item.tokens[index] == token), default=0)
        if not lead or step - lead >= start:
            yield step - lead, SequenceOutput(case=item.case, lead=item.tokens[:lead], stop=token)
