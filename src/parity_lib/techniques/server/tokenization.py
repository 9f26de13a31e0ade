"""How a server turns text and chats into tokens: those of the workload, and some that a workload may lack."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.common.privacy import publishable
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.parting import parting
from parity_lib.core.evidence.records import OwnTokens
from parity_lib.runtime.tokens.trials import CHATS, TEXTS
from parity_lib.techniques.server.caller import Caller
from parity_lib.techniques.server.client import RefusedError
from parity_lib.techniques.server.dialects import Chat
from parity_lib.techniques.server.evidence import TokenizerTrial
from parity_lib.workloads import Case, Workload

RENDERING = {"add_generation_prompt", "continue_final_message", "documents"}
"""Arguments of transformers' renderer, which servers do not take among a template's."""
MOST_COUNTED = 128
"""A count costs a prefill, so a trial text with more tokens is sent only where its ids can be had."""


@dataclass
class Prompt:
    name: str
    sent: str | Chat
    right: list[list[int]]
    """Where transformers departs from the checkpoint's own tokenizer.json, a server may follow either."""

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.sent, str)


@dataclass
class Tokenization:
    caller: Caller
    own: OwnTokens | None = None
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    trials: list[TokenizerTrial] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    chats: dict[str, bool] = field(default_factory=dict)
    """Whether each was answered."""

    def ask(self, prompt: Prompt, count_anyway: bool, count_instead: bool) -> tuple[list[int] | None, int | None]:
        server, ids, count = self.caller.server, None, None
        try:
            ids = server.tokenize(prompt.sent) if self.caller.probe.tokenizes else None
            if count_instead if ids is None else count_anyway and ids in prompt.right:
                count = server.count(prompt.sent)
        except RefusedError as error:
            self.refused[prompt.name] = publishable(error)
        else:
            self.chats |= {prompt.name: ids is not None or count is not None} if prompt.is_chat else {}
        return ids, count

    def compare(self, workload: Workload, inputs: Inputs) -> None:
        """What is found stays here, also if the server fails on the way."""
        self.compare_cases(workload, inputs)
        self.compare_trials()
        if any(self.chats.values()):  # then it has the endpoint, whatever status it gave for the others
            self.refused |= {name: "it answers other chats" for name, answered in self.chats.items() if not answered}
        elif self.chats:
            self.notes.append("Its chat template was not checked: it has no endpoint that shows or counts a chat.")

    def compare_cases(self, workload: Workload, inputs: Inputs) -> None:
        """What it runs need not be what it shows, so the longest text and the longest chat are counted all the same."""
        kinds, template = set(), self.caller.server.facts.get("template")
        prompts = sorted(_cases(workload, inputs, self.caller), key=lambda prompt: -len(prompt.right[0]))
        for prompt in track(prompts, "server: tokenizing"):
            ids, count = self.ask(prompt, prompt.is_chat not in kinds, prompt.is_chat or self.caller.probe.takes_ids)
            kinds.add(prompt.is_chat)
            if ids is not None:
                self.own = self.own or OwnTokens(differing={}, template=inputs.fingerprints["template"])
                if ids not in prompt.right:
                    self.own.differing[prompt.name] = ids
                    self.own.template = fingerprint_value(template) if template else self.own.template
            if count is not None:
                self.counts[prompt.name] = (count if count in map(len, prompt.right) else len(prompt.right[0]), count)

    def compare_trials(self) -> None:
        for prompt in _trials(self.caller):
            expected, trial = prompt.right[0], TokenizerTrial(name=prompt.name)
            ids, count = self.ask(prompt, False, prompt.is_chat or len(expected) <= MOST_COUNTED)
            if ids is not None and ids not in prompt.right:
                trial = TokenizerTrial(name=prompt.name, **vars(parting(expected, ids)))
            elif count is not None and count not in map(len, prompt.right):
                trial.counts = (len(expected), count)
            self.trials += [] if ids is None and count is None else [trial]


def workload_chats(workload: Workload, inputs: Inputs, caller: Caller) -> dict[tuple[int, ...], Chat]:
    """By their ids."""
    prompts = _cases(workload, inputs, caller)
    return {tuple(ids): each.sent for each in prompts if isinstance(each.sent, Chat) for ids in each.right}


def _cases(workload: Workload, inputs: Inputs, caller: Caller) -> Iterator[Prompt]:
    """Each as a user would send it. Servers differ on a chat that ends with the assistant, so that goes as text."""
    for source, case in zip(workload.cases_as_run, inputs.cases, strict=True):
        messages = [message.model_dump() for message in source.messages or []]
        right = [*inputs.spellings(case), inputs.disputed.get(case.id, case.ids)]
        arguments = inputs.template_defaults | (source.chat_template_kwargs or {})
        awaits_answer = bool(messages) and messages[-1]["role"] != "assistant" and not arguments.keys() & RENDERING
        if awaits_answer and source.question is None and caller.words.has_template:
            yield Prompt(case.id, as_sent(source.with_defaults(inputs.template_defaults)), right)
        elif source.ids is None and (text := caller.words.as_prompt(case.ids)) is not None:
            yield Prompt(case.id, text, right)


def _trials(caller: Caller) -> Iterator[Prompt]:
    """The texts are normalised, because llama.cpp leaves that to its clients."""
    trials: dict[str, Any] = {name: unicodedata.normalize("NFKC", text) for name, text in TEXTS.items()}
    trials |= {f"a chat of {name}": chat for name, chat in CHATS.items()}
    for name, sent in trials.items():
        if right := caller.words.spellings(sent):
            chat = sent if isinstance(sent, str) else Chat(sent, None, caller.inputs.template_defaults)
            yield Prompt(name, chat, right)
    for source in filter(None, (each.source for each in caller.inputs.added)):
        if right := caller.words.spellings(
            [each.model_dump() for each in source.messages or []], source.template_arguments
        ):
            yield Prompt(source.id, as_sent(source), right)


def as_sent(case: Case) -> Chat:
    """OpenAI's API takes the arguments of a tool's call as JSON text, and a template as an object."""
    messages = [message.model_dump() for message in case.messages or []]
    for function in (call.get("function", {}) for message in messages for call in message.get("tool_calls") or []):
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return Chat(messages, case.tools, case.chat_template_kwargs)
