"""Time speculation against plain decoding, at each draft depth, on prompts of the workload."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from parity_lib.common.errors import ParityError
from parity_lib.common.steps import step
from parity_lib.common.timing import WARM_UP, take_turns
from parity_lib.core.evidence.records import Evidence, Timing
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.latency import require_room, timed
from parity_lib.runtime.outputs import greedy
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.technique import candidate_load
from parity_lib.techniques.speculative.evidence import DEPTH, LOOP_ALONE, TIMED_CASES
from parity_lib.techniques.speculative.parameters import SpeculativeParameters

MOST_CASES = 6
TIMED_TOKENS = 32
WARM_UP_TOKENS = 4
LONG_PROMPT = 256
"""A longer prompt is timed only for want of others: its prefill would drown its decoding."""


@step
def time_depths(evidence: Evidence, settings: Settings, depths: Sequence[int] = ()) -> list[Timing]:
    """Speculation against plain decoding, at its own depth and at these."""
    return timed(evidence, settings, partial(_take_turns, evidence, SpeculativeParameters.of(settings), depths))


def _take_turns(evidence: Evidence, settings: SpeculativeParameters, depths: Sequence[int]) -> list[Timing]:
    """Plain decoding is the candidate's own or, where it has none, the stock path's. The order rotates by case."""
    comparison, inputs, engine = evidence.comparisons[0], evidence.inputs, parse_engine(settings.candidate)
    alone, own_plain = comparison.find("alone"), comparison.find("plain") is not None
    if alone is None or len(alone.items) < 2 or not any(item.drafted for item in alone.items):
        return []
    if any(depth < 1 for depth in depths):
        raise ParityError("a draft depth must be at least 1")
    items = sorted(alone.items, key=lambda item: (len(item.prompt(inputs)) > LONG_PROMPT, -len(item.tokens)))
    cases = [inputs.case(item.case) for item in items[:MOST_CASES]]

    with ExitStack() as stack:
        plain = candidate = stack.enter_context(open_worker(engine, "candidate", settings.timeout))
        driven = LOOP_ALONE in candidate.load(candidate_load(settings, settings.dtype), inputs).details
        if not own_plain:
            reference = Reference(settings, inputs)
            request = reference.request(comparison.precision)
            require_room(settings, candidate_load(settings, settings.dtype), request)
            plain, stock = stack.enter_context(reference.open(request, whole=True))
            if not stock.generates:
                raise ParityError("the reference has no generate to time speculation against")
        deepest = max(drafted for item in alone.items for drafted, _ in item.cycles or [(0, 0)])
        fixed = not own_plain or (driven and settings.draft == "mtp")
        tried = [deepest] if fixed else sorted({*depths, settings.depth})

        def pace(depth: int, turn: int) -> float:
            case, tokens = (cases[0], WARM_UP_TOKENS) if turn == WARM_UP else (cases[turn], TIMED_TOKENS)
            sampling = greedy(inputs, min(tokens, case.max_tokens or settings.max_tokens), settings.seed, depth)
            seconds, generated = (candidate if depth else plain).seconds(case.ids, sampling)
            return seconds / max(generated, 1)

        slow, *fast = take_turns([partial(pace, depth) for depth in (0, *tried)], len(cases))
    work, names = "its plain decoding" if own_plain else "the stock path", [case.id for case in cases]
    timings = (Timing(work=work, stock=slow, candidate=paces) for paces in fast)
    return [TIMED_CASES.put(DEPTH.put(timing, depth), names) for timing, depth in zip(timings, tried, strict=True)]
