"""Time the candidate against the stock path. This is the one step with two models in memory."""

from collections.abc import Sequence
from typing import Any

from parity_lib.collect.depths import time_depths
from parity_lib.collect.prepare import checkpoint_of
from parity_lib.collect.reference import Reference
from parity_lib.collect.states import time_reuse
from parity_lib.collect.streams import time_streams
from parity_lib.engines.base import Load
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Evidence, Timing
from parity_lib.privacy import publishable
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings
from parity_lib.steps import step

REPEATS = 5
PREFILL_TOKENS = 32
DECODE_PROMPT_TOKENS = 2
DECODE_TOKENS = 6


@step
def time_paths(evidence: Evidence, settings: Settings, depths: Sequence[int] = ()) -> list[Timing]:
    """After a warm-up the two paths take turns, so that a busy machine slows both. Recordings cannot take turns.

    Speculation is timed against plain decoding, at its own depth and at these `depths`.
    """
    if "recording" in (parse_engine(settings.candidate).kind, parse_engine(settings.reference).kind):
        return []
    if any(rung.crashes for rung in evidence.rungs):
        return []
    if evidence.server is not None:
        return time_streams(evidence, settings)
    try:
        if settings.caching:
            return time_reuse(evidence, settings)
        timings = [] if settings.speculative else _take_turns(evidence, settings)
        return timings + (time_depths(evidence, settings, depths) if settings.speculates else [])
    except ParityError as error:  # two models may not fit where one did, and that must not cost the verdict
        evidence.notes.append(f"Latency could not be measured ({publishable(error)}).")
        return []


def _batches(inputs: Inputs) -> dict[str, tuple[Any, ...]]:
    """A decision model's narrowest and widest batch, as arguments of `Session.seconds`."""
    widths = {
        index: max(len(inputs.cases[member].ids) for member in case.decision.batch)
        for index, case in enumerate(inputs.cases)
        if case.decision
    }
    ends = [end(widths, key=widths.__getitem__) for end in (min, max) if widths]
    batches = {widths[index]: inputs.span(index).batch for index in ends}
    return {f"answer {len(batch)} × {width} tokens": ([], None, batch) for width, batch in batches.items()}


def _take_turns(evidence: Evidence, settings: Settings) -> list[Timing]:
    engine, inputs = parse_engine(settings.candidate), evidence.inputs
    reference = Reference(settings, inputs)
    request = Load(engine, checkpoint_of(settings, "candidate"), settings.dtype, settings.device)
    with (
        reference.open(reference.request(evidence.rungs[0].precision)) as (stock, stock_loaded),
        open_session(engine, "candidate", settings.timeout) as candidate,
    ):
        loaded = candidate.load(request, inputs)
        ids = min((case.ids for case in inputs.cases), key=lambda ids: abs(len(ids) - PREFILL_TOKENS))
        jobs = _batches(inputs)
        if loaded.scores and not jobs:
            jobs[f"score {len(ids)} tokens"] = (ids, None)
        if loaded.generates and stock_loaded.generates:
            # The last token of the vocabulary stands in for the stop tokens, so that both paths run every step.
            sampling = Sampling(max_tokens=DECODE_TOKENS, stop_ids=(inputs.width - 1,))
            jobs[f"decode {DECODE_TOKENS} tokens"] = (ids[:DECODE_PROMPT_TOKENS], sampling)

        timings = [Timing(work=work, stock=[], candidate=[]) for work in jobs]
        for repeat in track(range(1 + REPEATS), "timing"):
            for timing in timings:
                turns = [(stock, timing.stock), (candidate, timing.candidate)]
                for session, seconds in turns if repeat % 2 else turns[::-1]:
                    elapsed = session.seconds(*jobs[timing.work])
                    seconds += [elapsed] if repeat else []
    return timings
