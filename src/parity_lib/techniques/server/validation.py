"""Settle which tokens a reply holds, and which of its log-probabilities can be believed."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from parity_lib.core.evidence.trace import DEPTH, TopLogprobs
from parity_lib.core.generation import shared_length
from parity_lib.techniques.server.codec import BROKEN, TextCodec
from parity_lib.techniques.server.evidence import Flaw
from parity_lib.techniques.server.replies import Reply, Step

SLACK = 0.3
"""In nats: how far the total may pass 1. A normaliser in bfloat16 is rounded by up to a quarter."""
SAME = 1e-4
"""Two statements of one log-probability agree within this."""
TIDY = re.compile(r" +(?=[.,!?']|n't)|(?<=') +")
"""The spaces that transformers may clean up."""


@dataclass
class Row:
    """What is believed of one position."""

    chosen: float = math.nan
    alternatives: list[tuple[int, float]] = field(default_factory=list)
    """The likeliest first; -1 for a token whose text could be that of several."""


@dataclass
class Vetted:
    tokens: list[int]
    rows: list[Row]
    inferred: bool
    """Its tokens were read from its text."""
    garbled: bool
    flaws: Counter[Flaw]


def vet(reply: Reply, prompt: list[int], width: int | None, words: TextCodec) -> Vetted:
    """`width` is how many alternatives were asked for, and None if no number is wanted."""
    named = [words.identify(step.token) for step in reply.steps]
    known = [token for token in named if token is not None]
    flaws: Counter[Flaw] = Counter()
    inferred = reply.ids is None and not (known and known == named and _spell(known, reply, prompt, words))
    if reply.ids is not None:
        tokens, usable = reply.ids, len(reply.steps) if len(reply.steps) == len(reply.ids) else 0
    elif inferred:
        tokens = words.split(reply.text, prompt)
        usable = shared_length(tokens, [-1 if token is None else token for token in named])
    else:
        tokens, usable = known, len(known)
    rows = [Row() for _ in tokens]
    if width is not None and _all_alike(reply.steps):
        flaws["placeholder"], usable = usable, 0
    for place, step in enumerate(reply.steps[:usable] if width is not None else []):
        rows[place], flaw = vet_step(step, tokens[place], width or 0, words)
        flaws.update([flaw] if flaw else [])
    garbled = reply.ids is not None and not _spell(tokens, reply, prompt, words)
    return Vetted(tokens, rows, inferred, garbled, flaws)


def nonfinite(reply: Reply) -> int:
    return sum(not value < math.inf for step in reply.steps + reply.prompt_steps for value in _values(step))


def _all_alike(steps: list[Step]) -> bool:
    """Different tokens, and one finite number for them all."""
    values = {value for step in steps for value in _values(step)}
    return len({step.token for step in steps}) > 2 and len(values) == 1 and math.isfinite(values.pop())


def _values(step: Step) -> list[float]:
    return [value for value in (step.logprob, *(value for _, value in step.alternatives)) if value is not None]


def _spell(tokens: list[int], reply: Reply, prompt: list[int], words: TextCodec) -> bool:
    """Whether the reply's text is that of these tokens. It may lack that of the token at which it stopped."""
    if reply.parsed:
        return reply.ids is not None or reply.generated == len(tokens)
    if reply.ids is None and reply.generated != len(tokens):  # then only the text can show that one is missing
        return reply.text.lstrip() == words.decode(tokens, prompt).lstrip()
    # Servers hide added tokens, space them out, or move the reasoning that they enclose, so the text before one counts.
    plain = list(takewhile(lambda token: token not in words.added, tokens))
    if len(plain) < len(tokens) - 1 or (len(plain) < len(tokens) and words.decode(tokens[-1:])):
        return same_text(words.decode(plain, prompt), reply.text, whole=False)
    return any(
        same_text(words.decode(each, prompt), reply.text) for each in (plain, tokens[: len(tokens) - reply.stopped])
    )


def same_text(expected: str, found: str, whole: bool = True) -> bool:
    """Servers differ in spaces at the ends and before punctuation, and in characters of which they have a part."""
    wanted, given = (TIDY.sub("", text.replace(BROKEN, "")).strip() for text in (expected, found))
    if expected.startswith(BROKEN) and not given[:1].isascii() and not given.startswith(wanted[:1] or BROKEN):
        given = given[1:].lstrip()  # the prompt held the start of that character
    if expected.endswith(BROKEN) and wanted.startswith(given):  # vLLM holds back all that a broken character follows
        return not re.search("[!-~]", wanted[len(given) :])
    return given == wanted if whole else given.startswith(wanted)


def vet_step(step: Step, token: int | None, width: int, words: TextCodec) -> tuple[Row, Flaw | None]:
    """`token` is the one that was chosen greedily there, or None in a prompt."""
    values = _values(step)
    listed = [(words.identify(name), value) for name, value in step.alternatives if value is not None]
    listed = sorted((pair for pair in listed if -DEPTH < pair[1] < math.inf), key=lambda pair: -pair[1])[:width]
    if not values or not all(value < math.inf for value in values):
        return Row(), None
    if max(values) > SLACK or sum(math.exp(value) for _, value in listed) > math.exp(SLACK):
        return Row(), "impossible"
    if len(listed) < 2 and step.logprob in (0.0, None):  # with no alternatives to ask for, 0.0 may be the truth
        return Row(), "placeholder" if width else None
    row = Row(alternatives=[(-1 if name is None else name, value) for name, value in listed])
    if token is None:
        return row, None
    if step.logprob is None or step.logprob <= -DEPTH:
        return Row(), "placeholder"
    if words.identify(step.token) not in (token, None):
        return Row(), "misnamed"
    own = [value for name, value in listed if name == token]
    if listed and any(abs(value - step.logprob) > SAME for value in (*own, listed[0][1])):
        return Row(), "contradiction"
    row.chosen = step.logprob
    return row, None


def as_top_logprobs(rows: list[Row], width: int) -> TopLogprobs | None:
    """None where no row has a number. Alternatives are kept if most rows that have numbers have them."""
    numbered = [row for row in rows if row.alternatives or not math.isnan(row.chosen)]
    if 2 * sum(sum(token >= 0 for token, _ in row.alternatives) > 1 for row in numbered) <= len(numbered):
        width = 0
    ids, logprobs = np.full((len(rows), width), -1, np.int32), np.full((len(rows), width), np.nan, np.float32)
    for place, row in enumerate(rows):
        for rank, pair in enumerate(row.alternatives[:width]):
            ids[place, rank], logprobs[place, rank] = pair
    listed = TopLogprobs(ids=ids, logprobs=logprobs, chosen=np.array([row.chosen for row in rows], np.float32))
    return listed if listed.has_logprobs.any() else None
