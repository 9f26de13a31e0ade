"""A small sample under each of several sampling settings. Each is set so far from neutral that ignoring it shows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, cycle, islice, repeat
from typing import Any

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import PENALTIES, PER_ROW, Sampling
from parity_lib.core.settings import Settings
from parity_lib.runtime.asking import BATCHES, KNOWN_ORDER, KNOWN_PENALTIES, Asking, Call
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.coverage.evidence import ECHO, ESSAY, ROW, plan_of
from parity_lib.techniques.coverage.room import endless, room_after, unlikely_stop
from parity_lib.techniques.sampling.evidence import SETTINGS, in_words

TOKENS, ROW_TOKENS, LATE_ROW_TOKENS, MOST_TRIES = 40, 20, 4, 4
LOOP_TOKENS = 96
"""Past 64, which is all that some penalties count."""
Setting = dict[str, Any]
HOT: Setting = {"temperature": 1.6}
FILTERS: list[Setting] = [
    {"temperature": 0.3},
    HOT | {"top_k": 4},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.2},
]
"""None of these depends on the order of a sampler's steps."""
IN_ORDER: Setting = HOT | {"top_k": 40, "top_p": 0.7}
STRONG: Setting = {"repetition_penalty": 1.5, "frequency_penalty": 2.0, "presence_penalty": 2.0}
"""OpenAI's API allows the last two up to 2."""
SLIGHT = 0.3
"""A frequency penalty that has to add up before it ends a loop."""
GREEDY_ONLY = "Sampling was not checked: the candidate only decodes greedily, and lists no features."


def sampling_settings() -> Pass:
    """Sample a few tokens under each filter and penalty that the candidate has, alone and in a batch."""

    def rows(inputs: Inputs, _: Settings) -> int:
        return 0 if plan_of(inputs).quick or inputs.task != "causal" else 24 * TOKENS

    return Pass(SETTINGS, run=_run, calls=_calls, rows=rows)


def _run(candidate: Candidate) -> PassOutput | None:
    loaded, inputs = candidate.loaded, candidate.inputs
    if candidate.decodes and loaded.presumed_order:
        prompt = inputs.case(inputs.added_of(ROW)[0]).ids
        short = replace(candidate.greedy, max_tokens=min(8, room_after(inputs, ROW)), stop_ids=unlikely_stop(inputs))
        if not candidate.worker.apply(_samples, prompt, short):
            candidate.notes.append(GREEDY_ONLY)
            return None
    output = candidate.make_calls(SETTINGS, _calls)
    if output and candidate.request.engine.kind == "function" and not loaded.features:
        output.trace = None  # what it shows may come from after its filters
        for item in output.items:
            item.digest = item.logprobs = None
    return output


def _samples(runner: Runner, prompt: list[int], greedy: Sampling) -> bool:
    """Code that says nothing of its sampler may have none, and then ignores a temperature or refuses it."""
    assert runner.generate is not None
    tried = (greedy, *(replace(greedy, temperature=2.0, seed=seed) for seed in range(3)))
    with suppress(NotImplementedError, AssertionError, ValueError):
        return len({tuple(map(int, next(iter(runner.generate([prompt], each))).tokens)) for each in tried}) > 1
    return False


def _calls(asking: Asking) -> Iterator[Call]:
    inputs, able, widest = asking.inputs, asking.able, plan_of(asking.inputs).batch
    cases, seeds = cycle(inputs.added_of(ROW)), count(1000 * (2 * asking.greedy.seed + asking.brief) + 1)

    def request(setting: Setting, tokens: int, seed: int) -> SequenceOutput:
        return _named(asking, next(cases), max_tokens=min(tokens, room_after(inputs, ROW)), seed=seed, **setting)

    def only_able(setting: Setting) -> Setting:
        return {name: value for name, value in setting.items() if name in ("temperature", *able)}

    filters = [each for each in FILTERS if each == only_able(each)]
    penalties = [{name: STRONG[name]} for name in PENALTIES if name in able]
    together = [only_able(IN_ORDER)] if KNOWN_ORDER in able else []
    together += [only_able(STRONG | {"temperature": 1.0, "top_k": 4})] if penalties and KNOWN_PENALTIES in able else []
    if asking.brief:  # rounding blurs the edge of top-k, and the choices that a penalty makes
        filters, together = [each for each in filters if "top_k" in each], []
    for setting in filters + penalties + together:
        left = TOKENS
        for _ in range(MOST_TRIES):  # an answer may end early
            yield [request(setting, left, next(seeds))]
            if (left := left - sum(len(item.targets) for item in asking.last)) < TOKENS // 4:
                break
    for case in inputs.added_of(ESSAY) if {"repetition_penalty", KNOWN_PENALTIES} <= able else ():
        yield [_named(asking, case, max_tokens=min(ROW_TOKENS, room_after(inputs, ESSAY)), **penalties[0])]
    if "frequency_penalty" in able and room_after(inputs, ROW) > ROW_TOKENS + LOOP_TOKENS:
        yield from _out_of_a_loop(asking)
    if BATCHES not in able or widest < 2:
        return
    for setting in penalties if asking.brief else filters + penalties:
        seed = next(seeds)
        yield [request(setting, ROW_TOKENS if setting in penalties else ROW_TOKENS // 2, seed) for _ in range(2)]
    if PER_ROW in able:  # neighbours differ, so that settings which slip by a row when one leaves do too
        mixed = [each for setting in (*together[:1], *filters[::-1], *penalties) for each in (setting, {})]
        lengths = chain(range(TOKENS // 4, TOKENS // 4 + len(mixed)), repeat(LATE_ROW_TOKENS))
        yield [request(*each, next(seeds)) for each in islice(zip(cycle(mixed), lengths), widest)]


def _named(asking: Asking, case: int, **setting: Any) -> SequenceOutput:
    """A request whose kind is its settings."""
    return asking.request(case, in_words(replace(asking.greedy, **setting)), **setting)


def _out_of_a_loop(asking: Asking) -> Iterator[Call]:
    """A frequency penalty shows how it counts where an answer repeats itself, also within one block of drafts."""
    answers = []
    for case in asking.inputs.added_of(ECHO) + asking.inputs.added_of(ROW)[:2]:
        yield [_named(asking, case, max_tokens=ROW_TOKENS)]
        answers += [item for item in asking.last if len(item.tokens) == ROW_TOKENS]
    for loop in sorted(answers, key=lambda item: len(set(item.tokens[ROW_TOKENS // 2 :])))[:1]:
        for penalty, tokens in ((SLIGHT, LOOP_TOKENS), (STRONG["frequency_penalty"], ROW_TOKENS)):
            item = _named(asking, loop.case, max_tokens=tokens, frequency_penalty=penalty, stop_ids=endless(asking))
            yield [item.model_copy(update={"lead": loop.tokens[:-1]})]
