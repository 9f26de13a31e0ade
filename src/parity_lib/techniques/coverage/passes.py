"""The added passes. Each is a list of calls, which a loaded engine and a server both make."""

from collections.abc import Iterator
from itertools import cycle, islice

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import PER_ROW
from parity_lib.core.settings import Settings
from parity_lib.runtime.asking import BATCHES, STOP_IDS, Asking, Call
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.passes import Pass
from parity_lib.techniques.coverage.evidence import (
    CROSSING,
    JOINING,
    LEDGER,
    LONG,
    LONG_ANSWERS,
    LONG_DECODING,
    LONG_FORWARD,
    ROW,
    SHORTEST,
    WIDE,
    plan_of,
)
from parity_lib.techniques.coverage.padding import padded_batches
from parity_lib.techniques.coverage.plan import STEPS
from parity_lib.techniques.coverage.room import endless, room_after, steady_length
from parity_lib.techniques.coverage.settings import sampling_settings

WIDE_STEPS, LEAVING_ROWS, LEAVING_STEPS = 8, 10, 12
LONG_ANSWER = 272
"""Past 256, where caches grow."""
BATCHED_STEPS, STRETCH = 470, 66
"""So many steps meet a fault that strikes one in 200, nine times in ten. After a long answer they come in stretches."""
MOST_CALLS = 24


def beyond_the_workload() -> list[Pass]:
    """All the added passes, the cheapest first."""
    return [padded_batches(), wide_batch(), sampling_settings(), long_answers(), long_forward(), long_decoding()]


def scored_cases(inputs: Inputs) -> list[int]:
    """The shortest come after the long ones, which may have left something behind."""
    return inputs.added_of(LONG) + inputs.added_of(SHORTEST)


def long_forward() -> Pass:
    """Score a prompt that crosses each boundary of the config, and then the shortest prompts."""

    def run(candidate: Candidate) -> PassOutput | None:
        return candidate.score(LONG_FORWARD, scored_cases(candidate.inputs))

    def rows(inputs: Inputs, _: Settings) -> int:
        return sum(len(inputs.positions(inputs.span(case))) for case in scored_cases(inputs))

    return Pass(LONG_FORWARD, run=run, rows=rows)


def long_decoding() -> Pass:
    """Decode across each boundary, from the long prompt, and then from the shortest prompts."""

    def rows(inputs: Inputs, _: Settings) -> int:
        return 2 * STEPS * sum(inputs.case(case).decode for case in inputs.added_of(CROSSING) + scored_cases(inputs))

    return Pass(LONG_DECODING, calls=_long_calls, rows=rows)


def _long_calls(asking: Asking) -> Iterator[Call]:
    inputs, plan = asking.inputs, plan_of(asking.inputs)

    def call(*cases: int) -> Call:
        return [asking.request(case, max_tokens=STEPS, stop_ids=endless(asking)) for case in cases]

    crossing, batches = inputs.added_of(CROSSING), BATCHES in asking.able and plan.batch != 1
    windows = [
        case
        for case in crossing
        if any(0 <= each.length - len(inputs.case(case).ids) < STEPS for each in plan.boundaries)
    ]
    alone = windows if asking.brief else crossing + scored_cases(inputs)
    yield from (call(case) for case in alone if inputs.case(case).decode)
    # A batch has another kind of cache. Past a switch of RoPE, one row would change the others' frequencies.
    for case in windows[:1] + [case for case in crossing if case not in windows and not asking.brief]:
        if batches and len(inputs.case(case).ids) + STEPS <= steady_length(inputs):
            yield call(inputs.added_of(ROW)[0], case)
    if batches and len(shortest := inputs.added_of(SHORTEST)) > 1:
        yield call(*shortest[: plan.batch])


def wide_batch() -> Pass:
    """Decode `batch` prompts of mixed lengths in one call, and then a batch whose rows finish one after another."""

    def rows(inputs: Inputs, _: Settings) -> int:
        batch = plan_of(inputs).batch
        return (batch * WIDE_STEPS + LEAVING_ROWS * LEAVING_STEPS) * (batch > 1 and bool(inputs.added_of(ROW)))

    return Pass(WIDE, calls=_wide_calls, rows=rows)


def _wide_calls(asking: Asking) -> Iterator[Call]:
    inputs = asking.inputs
    if BATCHES not in asking.able or asking.brief:
        return
    cases = inputs.added_of(ROW)[: plan_of(inputs).batch]
    yield [asking.request(case, "wide", max_tokens=WIDE_STEPS) for case in cases]
    answers = asking.last[:LEAVING_ROWS]
    by_length = sorted(answers, key=lambda item: -len(item.prompt(inputs)))
    if len(answers) < 2:
        return
    if STOP_IDS in asking.able:
        stop_ids = (*asking.greedy.stop_ids, *_staggering_stops(by_length))
        yield [asking.request(item.case, "leaving", max_tokens=LEAVING_STEPS, stop_ids=stop_ids) for item in answers]
    elif PER_ROW in asking.able:
        kinds = {item.case: JOINING if rank >= 0.7 * len(answers) else "leaving" for rank, item in enumerate(by_length)}
        yield [
            asking.request(item.case, kinds[item.case], max_tokens=2 + 2 * by_length.index(item)) for item in answers
        ]


def _staggering_stops(answers: list[SequenceOutput]) -> list[int]:
    """Tokens that end the first of these answers soonest, and a few others at later steps.

    Of the tokens that a row gives in time, the one that ends the fewest other rows is taken.
    """
    stops: list[int] = []
    for step, item in enumerate(answers[: len(answers) // 2], 1):
        if not set(item.tokens) & set(stops):
            others = [each.tokens for each in answers if each is not item]
            choices = item.tokens[step : step + 2 + 3 * bool(stops)] or item.tokens
            ends = {token: sum(token in tokens for tokens in others) for token in choices}
            stops += sorted((token for token in ends if not stops or ends[token] <= 1), key=ends.__getitem__)[:1]
    return stops


def long_answers() -> Pass:
    """One answer that outgrows a cache, and hundreds of steps in a batch."""

    def rows(inputs: Inputs, _: Settings) -> int:
        ledgers = [case for case in inputs.added if case.kind == LEDGER]
        return sum((LONG_ANSWER + 2 * BATCHED_STEPS) // case.stride for case in ledgers[:1])

    return Pass(LONG_ANSWERS, calls=_long_answer_calls, rows=rows)


def _long_answer_calls(asking: Asking) -> Iterator[Call]:
    inputs, plan = asking.inputs, plan_of(asking.inputs)
    cases, room = inputs.added_of(LEDGER), room_after(inputs, LEDGER)

    def call(kind: str, steps: int, *cases: int) -> Call:
        return [asking.request(case, kind, max_tokens=min(steps, room), stop_ids=endless(asking)) for case in cases]

    for case in cases[:3] if room > 1 and not asking.brief else ():  # an engine may keep to the model's own stop tokens
        yield call("alone", LONG_ANSWER, case)
        if any(len(item.tokens) >= min(LONG_ANSWER, room) for item in asking.last):
            break
    steps, pairs = 0, zip(cycle(cases), cycle(cases[1:]))
    for number, pair in enumerate(islice(pairs, MOST_CALLS) if BATCHES in asking.able and plan.batch > 1 else ()):
        if steps >= (3 * STRETCH if asking.brief else BATCHED_STEPS) or room < 2:
            break
        yield call("in a batch", STRETCH + 1 if number or asking.brief else LONG_ANSWER + 1, *pair)
        steps += batched_steps(asking.last)


def batched_steps(call: Call) -> int:
    """Those that at least two of its rows took together. The first token comes from the prefill."""
    return max(sorted(len(item.tokens) for item in call)[-2] - 1, 0) if len(call) > 1 else 0
