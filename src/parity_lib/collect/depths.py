"""Time speculation against plain decoding, at each draft depth, on prompts of the workload."""

from collections.abc import Sequence
from contextlib import ExitStack

from parity_lib.collect.passes import greedy
from parity_lib.collect.prepare import checkpoint_of, drafting_of
from parity_lib.collect.reference import Reference
from parity_lib.engines.base import Load
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Encoded
from parity_lib.evidence.records import Evidence, Timing
from parity_lib.progress import track
from parity_lib.settings import Settings

TIMED_CASES = 6
TIMED_TOKENS = 32
WARM_UP_TOKENS = 4
LONG_PROMPT = 256
"""A longer prompt is timed only for want of others: its prefill would drown its decoding."""


def time_depths(evidence: Evidence, settings: Settings, depths: Sequence[int]) -> list[Timing]:
    """Plain decoding is the candidate's own or, where it has none, the stock path's. The order rotates by case."""
    rung, inputs, engine = evidence.rungs[0], evidence.inputs, parse_engine(settings.candidate)
    alone, own_plain = rung.block("alone"), rung.block("plain") is not None
    if alone is None or len(alone.items) < 2 or not any(item.drafted for item in alone.items):
        return []
    if any(depth < 1 for depth in depths):
        raise ParityError("a draft depth must be at least 1")
    items = sorted(alone.items, key=lambda item: (len(item.prompt(inputs)) > LONG_PROMPT, -len(item.tokens)))
    cases = [inputs.cases[item.case] for item in items[:TIMED_CASES]]
    checkpoint = checkpoint_of(settings, "candidate")

    with ExitStack() as stack:
        plain = candidate = stack.enter_context(open_session(engine, "candidate", settings.timeout))
        request = Load(engine, checkpoint, settings.dtype, settings.device, drafting=drafting_of(settings))
        loops = candidate.load(request, inputs).speculation
        if not own_plain:
            reference = Reference(settings, inputs)
            plain, stock = stack.enter_context(reference.open(reference.request(rung.precision)))
            if not stock.generates:
                raise ParityError("the reference has no generate to time speculation against")
        deepest = max(drafted for item in alone.items for drafted, _ in item.cycles or [(0, 0)])
        tried = sorted({*depths, settings.depth}) if own_plain and (loops is None or loops.any_depth) else [deepest]
        paces: dict[int, list[float]] = {depth: [] for depth in [0, *tried]}

        def pace(case: Encoded, tokens: int, depth: int) -> float:
            sampling = greedy(inputs, min(tokens, case.max_tokens or settings.max_tokens), settings.seed, depth)
            return (candidate if depth else plain).pace(case.ids, sampling)

        for depth in paces:
            pace(cases[0], WARM_UP_TOKENS, depth)
        for turn in track(range(len(cases)), "timing each depth"):
            first = turn % len(paces)
            for depth in [*paces][first:] + [*paces][:first]:
                paces[depth].append(pace(cases[turn], TIMED_TOKENS, depth))
    work, names = "its plain decoding" if own_plain else "the stock path", [case.id for case in cases]
    return [Timing(work=work, stock=paces[0], candidate=paces[depth], depth=depth, cases=names) for depth in tried]
