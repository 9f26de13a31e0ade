"""Each server's reply, read into one shape."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, NonNegativeInt, ValidationError

from parity_lib.common.errors import explain
from parity_lib.techniques.server.client import ServerError
from parity_lib.techniques.server.evidence import Drafts

Name = int | str
"""A token's id or, where the server gives none, its text."""
BROKEN_OFF = ("abort", "error")
PARSED_PARTS = ("reasoning", "reasoning_content", "tool_calls")
SPECULATION = "vllm:spec_decode_num_"


class Step(BaseModel):
    """What a server says of one position."""

    token: Name | None = None
    logprob: float | None = None
    alternatives: list[tuple[Name, float | None]] = []


class Reply(BaseModel):
    text: str
    ids: list[int] | None = None
    """Only where the server lists its tokens apart from their log-probabilities."""
    steps: list[Step] = []
    prompt_steps: list[Step] = []
    """For each token of the prompt but the first."""
    stopped: bool
    """It ended before `max_tokens` of its own accord."""
    cut: bool = False
    """It went on, with tokens that its reply does not name."""
    parsed: bool = False
    """Its text is only a part of what was generated: the rest was taken for reasoning or for a call of a tool."""
    prompt_tokens: NonNegativeInt | None = None
    generated: NonNegativeInt | None = None
    cached: NonNegativeInt | None = None
    drafts: Drafts | None = None
    version: str | None = None


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn a reply of another shape into one message. It never quotes the reply, which could hold a secret."""
    try:
        yield
    except ValidationError as error:
        raise ServerError(f"the server's reply is not {what}: {explain(error)}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        missing = f": it has no {error}" if isinstance(error, KeyError) else ""
        raise ServerError(f"the server's reply is not {what}{missing}") from None


def require_finished(reason: Any) -> None:
    if reason in BROKEN_OFF:
        raise ServerError(f'the server broke off a completion ("{reason}")')


def read_completion(document: Any) -> Reply:
    """Of a text or of a chat, with log-probabilities in the layout of either."""
    with reading("a completion"):
        choice, usage = document["choices"][0], document.get("usage") or {}
        require_finished(choice.get("finish_reason"))
        message = choice.get("message") if "text" not in choice else None
        parsed = any((message or {}).get(part) for part in PARSED_PARTS)
        return Reply(
            text=choice["text"] if message is None else message["content"] or "",
            parsed=parsed,
            ids=choice.get("token_ids"),
            steps=_steps(choice.get("logprobs") or {}),
            prompt_steps=[
                Step(alternatives=[(int(token), entry["logprob"]) for token, entry in listed.items()])
                for listed in (choice.get("prompt_logprobs") or [])[1:]
            ],
            stopped=choice.get("finish_reason") != "length",
            prompt_tokens=usage.get("prompt_tokens") or None,
            generated=usage.get("completion_tokens") or None,
            cached=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            drafts=_drafts(document.get("timings") or {}),
            version=document.get("system_fingerprint"),
        )


def read_llama_cpp(document: Any) -> Reply:
    """From /completion. Its `tokens_cached` is what the slot holds afterwards, and not what it reused."""
    with reading("a llama.cpp completion"):
        ids, timings = document["tokens"], document["timings"]
        return Reply(
            text=document["content"],
            ids=ids,
            steps=_placed([read_entry(entry) for entry in document.get("completion_probabilities", [])], ids),
            stopped=document["stop_type"] != "limit",
            prompt_tokens=document["tokens_evaluated"],
            generated=document["tokens_predicted"],
            cached=timings.get("cache_n"),
            drafts=_drafts(timings),
        )


def _drafts(timings: Any) -> Drafts | None:
    return Drafts(drafted=timings["draft_n"], accepted=timings["draft_n_accepted"]) if "draft_n" in timings else None


def _steps(logprobs: Any) -> list[Step]:
    if "content" in logprobs:
        return [read_entry(entry) for entry in logprobs["content"] or []]
    tokens = logprobs.get("tokens") or []
    values, tops = (logprobs.get(name) or [None] * len(tokens) for name in ("token_logprobs", "top_logprobs"))
    return [
        step_of(_name(token), value, [(_name(name), top[name]) for name in top or {}])
        for token, value, top in zip(tokens, values, tops, strict=True)
    ]


def read_entry(entry: Any) -> Step:
    def name(each: Any) -> Name:
        return each["id"] if "id" in each else _name(each["token"])

    if not entry:
        return Step()
    alternatives = [(name(each), each["logprob"]) for each in entry.get("top_logprobs") or []]
    return step_of(name(entry), entry["logprob"], alternatives)


def step_of(token: Name, logprob: float | None, alternatives: list[tuple[Name, float | None]]) -> Step:
    """JSON has no NaN, and llama.cpp writes null. One null may be minus infinity, but not a whole list of them."""
    lost = bool(alternatives) and all(value is None for _, value in alternatives)
    return Step(token=token, logprob=math.nan if lost else logprob, alternatives=alternatives)


def _name(token: Name) -> Name:
    return int(token[9:]) if isinstance(token, str) and re.fullmatch(r"token_id:\d+", token) else token


def _placed(steps: list[Step], ids: Sequence[int]) -> list[Step]:
    """llama.cpp has no entry for a token that ends inside a character. One that fits in two places is dropped."""

    def places(names: Sequence[Name | None], tokens: Sequence[int]) -> list[int | None]:
        rest = iter(enumerate(tokens))
        return [next((place for place, token in rest if token == name), None) for name in names]

    if len(steps) == len(ids):
        return steps
    names, placed = [step.token for step in steps], [Step() for _ in ids]
    for step, first, last in zip(steps, places(names, ids), places(names[::-1], ids[::-1])[::-1], strict=True):
        if first is not None and last is not None and first == len(ids) - 1 - last:
            placed[first] = step
    return placed


def read_counters(metrics: str) -> Counter[str]:
    """vLLM's counters, summed over its engines. One for each draft position has that position after its name."""
    totals: Counter[str] = Counter()
    with reading("a page of Prometheus metrics"):
        lines = [line for line in metrics.splitlines() if re.match(r"vllm:\w+_total\b", line)]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.value < 2**63:
                    totals[sample.name + sample.labels.get("position", "")] += int(max(sample.value, 0))
    return totals


def drafts_in(counters: Counter[str]) -> Drafts | None:
    if not (drafted := counters[f"{SPECULATION}draft_tokens_total"]):
        return None
    prefix = f"{SPECULATION}accepted_tokens_per_pos_total"
    return Drafts(
        drafted=drafted,
        accepted=counters[f"{SPECULATION}accepted_tokens_total"],
        cycles=counters[f"{SPECULATION}drafts_total"],
        by_position=[
            counters[f"{prefix}{place}"] for place in range(sum(name.startswith(prefix) for name in counters))
        ],
    )
