"""A small sample under each of several sampling settings. Each is set so far from neutral that ignoring it shows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle
from typing import Any

from parity_lib.common.errors import EngineError, EngineLostError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import PENALTIES, PER_ROW
from parity_lib.core.passes import BATCH
from parity_lib.core.settings import Settings
from parity_lib.runtime.asking import BATCHES, KNOWN_ORDER, KNOWN_PENALTIES, Asking, Call
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.passes import Pass
from parity_lib.techniques.coverage.evidence import ECHO, ROW, plan_of
from parity_lib.techniques.sampling.evidence import SETTINGS, in_words

TOKENS, ROW_TOKENS, MOST_TRIES = 48, 20, 4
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
        return 0 if plan_of(inputs).quick or inputs.task != "causal" else 14 * TOKENS

    return Pass(SETTINGS, run=_run, calls=_calls, rows=rows)


def _run(candidate: Candidate) -> PassOutput | None:
    if candidate.decodes and candidate.loaded.presumed_order and not _samples(candidate):
        candidate.notes.append(GREEDY_ONLY)
        return None
    return candidate.make_calls(SETTINGS, _calls)


def _samples(candidate: Candidate) -> bool:
    """Code that says nothing of its sampler may have none."""
    asked, path = [SequenceOutput(case=candidate.inputs.added_of(ROW)[0])], [candidate.folder / "trial.safetensors"]
    greedy = replace(candidate.greedy, max_tokens=min(8, plan_of(candidate.inputs).room // 2), stop_ids=())
    try:
        tried = (greedy, *(replace(greedy, temperature=2.0, seed=seed) for seed in range(3)))
        return len({tuple(candidate.worker.generate(asked, each, path)[0].tokens) for each in tried}) > 1
    except EngineLostError:
        raise
    except EngineError:
        return False


def _calls(asking: Asking) -> Iterator[Call]:
    inputs, able, plan = asking.inputs, asking.able, plan_of(asking.inputs)
    cases, seeds = cycle(inputs.added_of(ROW)), count(1000 * (2 * asking.greedy.seed + asking.rerun) + 1)
    room = min(plan.room, inputs.rope_switch or plan.room) - max(
        len(inputs.case(case).ids) for case in inputs.added_of(ROW)
    )

    def request(setting: Setting, tokens: int, seed: int) -> SequenceOutput:
        item = asking.request(next(cases), max_tokens=max(min(tokens, room), 1), seed=seed, **setting)
        return item.model_copy(update={"request": in_words(item.sampling or asking.greedy)})

    def only_able(setting: Setting) -> Setting:
        return {name: value for name, value in setting.items() if name in ("temperature", *able)}

    penalties = [{name: STRONG[name]} for name in PENALTIES if name in able]
    settings = [each for each in FILTERS if each == only_able(each)] + penalties
    settings += [only_able(IN_ORDER)] if KNOWN_ORDER in able else []
    settings += [only_able(STRONG | {"temperature": 1.0, "top_k": 4})] if penalties and KNOWN_PENALTIES in able else []
    for setting in settings:
        left = TOKENS
        for _ in range(MOST_TRIES):  # an answer may end early
            yield [request(setting, left, next(seeds))]
            if (left := left - sum(len(item.targets) for item in asking.last)) < TOKENS // 4:
                break
    if "frequency_penalty" in able and room > 3 * ROW_TOKENS:
        yield from _out_of_a_loop(asking, min(TOKENS, room - ROW_TOKENS))
    if BATCHES not in able or (rows := min(plan.batch, BATCH.batch)) < 2:
        return
    narrow = only_able(HOT | {"top_k": 2}) if "top_k" in able else only_able(FILTERS[0])
    for setting in (narrow, *penalties[-1:]):
        seed = next(seeds)
        yield [request(setting, ROW_TOKENS, seed) for _ in range(min(rows, 3))]
    if PER_ROW in able:  # neighbours differ, so that settings which slip by a row when one leaves do too
        mixed: list[Setting] = [only_able(IN_ORDER if KNOWN_ORDER in able else FILTERS[1]), {}, narrow, *penalties, {}]
        yield [request(each, ROW_TOKENS // 2 + 3 * row, next(seeds)) for row, each in enumerate(mixed[: plan.batch])]


def _out_of_a_loop(asking: Asking, tokens: int) -> Iterator[Call]:
    """A frequency penalty shows how it counts where an answer repeats itself, also within one block of drafts."""
    answers = []
    for case in asking.inputs.added_of(ECHO) + asking.inputs.added_of(ROW)[:2]:
        yield [asking.request(case, in_words(asking.greedy), max_tokens=ROW_TOKENS, stop_ids=())]
        answers += [item for item in asking.last if len(item.tokens) == ROW_TOKENS]
    for loop in sorted(answers, key=lambda item: len(set(item.tokens[ROW_TOKENS // 2 :])))[:1]:
        for penalty, length in ((SLIGHT, tokens), (STRONG["frequency_penalty"], tokens // 2)):
            item = asking.request(loop.case, max_tokens=length, frequency_penalty=penalty, stop_ids=())
            yield [
                item.model_copy(update={"lead": loop.tokens[:-1], "request": in_words(item.sampling or asking.greedy)})
            ]
