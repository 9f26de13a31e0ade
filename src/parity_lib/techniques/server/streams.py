"""Set a server's streams beside its whole replies, and send it stop strings that span tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from parity_lib.core.generation import Sampling
from parity_lib.techniques.coverage.texts import openings
from parity_lib.techniques.server.client import RefusedError
from parity_lib.techniques.server.codec import BROKEN, TextCodec
from parity_lib.techniques.server.dialects import Ask, Chat, Chats, Dialect
from parity_lib.techniques.server.evidence import StreamTrial
from parity_lib.techniques.server.probes import TEXT

GREEDY = Sampling(max_tokens=24)
TAKING_TURNS = replace(GREEDY, frequency_penalty=2.0)
"""The penalty makes forced tokens take turns."""
TEXTS = {
    "emoji": "🦉🌋🧭 " * 4 + "🦉",
    "Japanese": "最終便は九時に出航します。" * 3 + "最終",
    "Russian": "Зимой река замерзает. " * 3 + "Зимой",
}
MOST_PROMPTS, PROMPT_WORDS, FORCED_WORDS = 4, 18, " the river and the harbour of that town"
"""For stop strings, since an answer may be too short or too uniform to hold one. At last the words are forced."""
REPEAT = "Repeat this, and say nothing else: "
TWO_BYTES = "\u04f9\u07c7\u02ad"
"""Rare characters, for which a tokenizer is likely to spend a token on each byte."""


@dataclass
class Streams:
    server: Dialect
    words: TextCodec
    template_arguments: dict[str, Any]

    def trials(self) -> Iterator[StreamTrial]:
        splits = False
        for name, text in TEXTS.items():
            for trial in self._compare(name, self._ask(text)):
                splits |= trial.splits
                yield trial
        pairs = (tokens for each in TWO_BYTES if len(tokens := self.words.split(each, [])) == 2)
        if not splits and (forced := next(pairs, None)):
            ask = replace(self._ask(TEXT), forced=tuple(forced), sampling=TAKING_TURNS)
            yield from self._compare("forced bytes", ask)
        asks = [self._ask(" ".join(text.split()[:PROMPT_WORDS])) for text in (TEXT, *openings(0, MOST_PROMPTS))]
        varied = tuple(dict.fromkeys(self.words.split(FORCED_WORDS, [])))
        for ask in (*asks, replace(asks[0], forced=varied, sampling=TAKING_TURNS)):
            if stops := list(self._stops(ask)):
                yield from stops
                return

    def _ask(self, text: str) -> Ask:
        chat = Chat([{"role": "user", "content": REPEAT + text}], None, self.template_arguments)
        return Ask(chat if isinstance(self.server, Chats) else text, GREEDY, cold=True)

    def _text(self, ask: Ask, streamed: bool) -> str | None:
        """None if it refuses, or has no streams."""
        server = self.server
        try:
            if not streamed:
                return server.read(server.client.json(server.path, server.body(ask))).text
            events = server.stream(ask)
        except RefusedError:
            return None
        texts = [str(text) for _, text, _ in events if text]
        return "".join(texts if server.streams_deltas else texts[-1:]) if events else None

    def _compare(self, name: str, ask: Ask) -> Iterator[StreamTrial]:
        """A near-tie may fall another way from one request to the next. So a fault must repeat, and the reply too."""
        wholes, faults = [], []
        for _ in range(3):
            whole, streamed = self._text(ask, False), self._text(ask, True)
            if whole is None or streamed is None:
                return
            wholes.append(whole)
            faults.append(_stream_fault(whole, streamed))
            if not faults[-1]:
                break
        if faults[-1] and wholes[-1] != wholes[-2] and faults != ["split"] * 3:
            return
        splits = any(len(self.words.split(each, [])) > 1 for each in set(wholes[-1]) if not each.isascii())
        yield StreamTrial(name=name, endpoint=self.server.path, kind="stream", fault=faults[-1], splits=splits)

    def _whole(self, ask: Ask) -> str:
        return (self._text(ask, False) or "").partition(BROKEN)[0]

    def _stops(self, ask: Ask) -> Iterator[StreamTrial]:
        whole = self._whole(ask)
        for name, stop in self._stop_strings(whole).items():
            for streamed in (False, True):
                if (found := self._text(replace(ask, stop=stop), streamed)) is None:
                    continue
                fault = _stop_fault(whole, stop, found)
                if fault and (self._text(replace(ask, stop=stop), streamed), self._whole(ask)) != (found, whole):
                    continue
                kind = "streamed stop" if streamed else "stop"
                yield StreamTrial.model_validate(
                    {"name": name, "endpoint": self.server.path, "kind": kind, "fault": fault}
                )

    def _stop_strings(self, text: str) -> dict[str, str]:
        """Each first occurs where two tokens meet, with some text before it."""
        tokens, found = self.words.split(text, []), dict[str, str]()
        ends = [len(self.words.decode(tokens[:count], tokens[:1])) for count in range(len(tokens) + 1)]
        for start, middle, end in zip(ends[1:], ends[2:], ends[3:], strict=False):
            spans = {
                "two whole tokens": (start, end),
                "parts of two tokens": (max(start, middle - 2), min(end - 1, middle + 2)),
            }
            for name, (first, last) in spans.items():
                if (
                    first < middle < last
                    and text[:first].strip()
                    and text[first:last].strip()
                    and text.find(text[first:last]) == first
                ):
                    found.setdefault(name, text[first:last])
        return found


def _stop_fault(whole: str, stop: str, found: str) -> str | None:
    """A text that parts from the whole reply before the stop string has forked, and shows nothing."""
    expected, text = whole.partition(stop)[0].strip(), found.strip()
    if stop in found or (text.startswith(expected) and len(text) > len(expected) + len(stop)):
        return "missed"
    return "cut" if text != expected and (text.startswith(expected) or expected.startswith(text)) else None


def _stream_fault(whole: str, streamed: str) -> Literal["split", "differs"] | None:
    """Servers differ in what they make of bytes that are no character, and of spaces at the ends."""
    intact, kept = (text.replace(BROKEN, "").strip() for text in (whole, streamed))
    if intact == kept:
        return "split" if BROKEN in streamed.strip().rstrip(BROKEN) and BROKEN not in whole else None
    return (
        "split" if BROKEN in streamed and any(not each.isascii() and each not in kept for each in intact) else "differs"
    )
