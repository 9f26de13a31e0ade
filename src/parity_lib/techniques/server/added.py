"""The added passes, as requests to a server."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from parity_lib.common.privacy import publishable
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import AddedCase
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import PENALTIES, PER_ROW, Sampling
from parity_lib.runtime.asking import BATCHES, KNOWN_ORDER, KNOWN_PENALTIES, Asking, Call
from parity_lib.runtime.outputs import greedy
from parity_lib.runtime.passes import Pass
from parity_lib.techniques.coverage.evidence import CHAT, LONG, ROW, plan_of
from parity_lib.techniques.sampling.evidence import ANY_PROMPT_COUNT
from parity_lib.techniques.server.caller import Caller, UnreadableError
from parity_lib.techniques.server.client import FailedError, RefusedError
from parity_lib.techniques.server.dialects import GREETING, Ask, Chat, Chats, Vllm
from parity_lib.techniques.server.evidence import CHATTING, StreamTrial
from parity_lib.techniques.server.passes import Answers, Passes
from parity_lib.techniques.server.probes import probe_chats
from parity_lib.techniques.server.streams import Streams
from parity_lib.techniques.server.tokenization import as_sent

TRIALS: dict[str, Any] = {"top_k": 2, "top_p": 0.5, "min_p": 0.5} | dict.fromkeys(PENALTIES, 1.5)
TURNS = 8
UNREADABLE = "Some samples could not be judged: its replies do not say which tokens were drawn."


class AddedPasses:
    def __init__(self, steps: Passes) -> None:
        self.steps, self.caller, self.inputs, self.server = steps, steps.caller, steps.inputs, steps.caller.server
        self.streams: list[StreamTrial] = []
        self.caller.as_text |= set(self.inputs.added_of(LONG))
        settings = steps.settings
        self.greedy = replace(
            greedy(self.inputs, settings.max_tokens, settings.seed), order=settings.sampler_order or self.server.order
        )

    def make(self, each: Pass) -> PassOutput | None:
        """A server's prefill shows in the first token of an answer, so no pass is made that only scores."""
        work = self._chats_and_streams if each.spec == CHATTING else partial(self._calls, each)
        return self.steps.attempt(each.spec.name, work) if each.calls or each.spec == CHATTING else None

    def _able(self, samples: bool) -> frozenset[str]:
        server, probe = self.server, self.caller.probe
        able = {*server.able, BATCHES, PER_ROW} | ({"top_k"} if probe.honours.get("top_k") else set())
        able |= {KNOWN_ORDER} if self.steps.settings.sampler_order else set()
        if isinstance(server, Vllm) and any(each.drafts for each in self.caller.exchanges):
            able -= {"top_k", "top_p", "min_p"}  # under speculation, a filter may kill its engine
        for name in (name for name in TRIALS if samples and name in able):
            trial = Ask(GREETING, replace(Sampling(max_tokens=1, temperature=1.0), **{name: TRIALS[name]}))
            able -= set() if server.attempt(trial) else {name}
        return frozenset(able)

    def _calls(self, each: Pass) -> PassOutput | None:
        assert each.calls is not None
        samples = each.spec.kind == "sampled"
        asking, answers = Asking(self.inputs, self.greedy, self._able(samples)), Answers()

        def answer(call: Call) -> Call:
            if not (call := list(filter(None, (self._fitted(item, len(call)) for item in call)))):
                return []
            try:
                if samples:
                    found: Answers = [(item, []) for item in self.caller.generate(call, self.greedy, [])]
                else:
                    found = self.caller.decode(each.spec.id, call, self.greedy, cold=True)
            except UnreadableError:
                self.steps.notes.append(UNREADABLE)
                return []
            except RefusedError as error:
                if isinstance(error, FailedError):
                    raise
                self.steps.notes.append(f"It refused some requests for {each.spec.name} ({publishable(error)}).")
                return []
            answers.extend(found)
            return [item for item, _ in found]

        for _ in track([each], f"server: {each.spec.name}"):
            asking.make(each.calls(asking), answer)
        widest = max((item.row + 1 for item, _ in answers), default=1)
        output = self.steps.output(each.spec.model_copy(update={"batch": widest}), answers)
        return output and (
            ANY_PROMPT_COUNT.put(output, True) if samples and KNOWN_PENALTIES not in asking.able else output
        )

    def _fitted(self, item: SequenceOutput, rows: int) -> SequenceOutput | None:
        """Within the server's context, where that is known. None if it cannot be sent."""
        assert item.sampling is not None
        case, context = self.inputs.case(item.case), self.caller.probe.context or plan_of(self.inputs).room + 1
        context //= min(rows, self.caller.probe.slots or 2)  # the requests of a batch may share it
        if case.kind == LONG and len(case.ids) + item.sampling.max_tokens >= context:
            item = item.model_copy(update={"kept": context - item.sampling.max_tokens - 1})
        assert item.sampling is not None
        prompt = item.prompt(self.inputs)
        sampling = replace(item.sampling, max_tokens=min(item.sampling.max_tokens, context - len(prompt) - 1))
        sendable = sampling.max_tokens > 0 and self.caller.prompt(item.case, prompt) is not None
        return item.model_copy(update={"sampling": sampling}) if sendable else None

    def _chats_and_streams(self) -> PassOutput | None:
        words, arguments = self.caller.words, self.caller.template_arguments
        self.streams += Streams(self.server, words, arguments).trials()
        chats = Chats.beside(self.server)
        if isinstance(self.server, Chats) or not words.has_template or not chats.attempt(Ask(GREETING, Sampling(1))):
            return None
        chats.choose_extras()
        self.streams += Streams(chats, words, arguments).trials()
        caller, answers = Caller(chats, probe_chats(chats, words), words, self.inputs), Answers()
        caller.exchanges = self.caller.exchanges
        for number in track(list(self._turns(caller)), "server: chats"):
            asked = SequenceOutput(case=number, sampling=self.greedy)
            try:
                answers += caller.decode(CHATTING.id, [asked], self.greedy, cold=True)
            except RefusedError as error:
                self.steps.notes.append(f'It refused the chat "{self.inputs.case(number).id}" ({publishable(error)}).')
        return self.steps.output(CHATTING, answers, caller.probe.alternatives)

    def _turns(self, caller: Caller) -> Iterator[int]:
        """Add a case for each chat that has one spelling. With tools, a server may constrain what is generated."""
        inputs, words, arguments = self.inputs, caller.words, self.caller.template_arguments
        turns = (words.decode(inputs.case(case).ids).strip() for case in inputs.added_of(ROW)[:TURNS])
        chats = {
            f"turn-{row}": Chat([{"role": "user", "content": text}], None, arguments) for row, text in enumerate(turns)
        }
        chats |= {each.id: as_sent(each.source) for each in inputs.added if each.source and not each.source.tools}
        for name, chat in chats.items():
            if len(spellings := set(map(tuple, words.spellings(chat.messages, chat.template_arguments)))) == 1:
                caller.chats[ids := spellings.pop()] = chat
                number, pieces = len(inputs.cases) + len(inputs.added), words.pieces(ids)
                inputs.added.append(AddedCase(id=name, kind=CHAT, ids=list(ids), pieces=pieces, group=number))
                yield number
