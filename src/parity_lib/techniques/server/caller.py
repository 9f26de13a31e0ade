"""Send a server the prompts of items, and keep what can be believed of its answers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import SequenceOutput
from parity_lib.core.generation import Generation, Sampling
from parity_lib.core.passes import PassId
from parity_lib.runtime.generations import item_of
from parity_lib.techniques.coverage.evidence import JOINING
from parity_lib.techniques.server.codec import BROKEN, TextCodec
from parity_lib.techniques.server.dialects import Ask, Chat, Chats, Dialect
from parity_lib.techniques.server.evidence import Exchange, Flaw, Probe
from parity_lib.techniques.server.replies import Reply, Step
from parity_lib.techniques.server.validation import Row, Vetted, nonfinite, vet, vet_step

ONE_TOKEN = Sampling(max_tokens=1)


class Caller:
    def __init__(self, server: Dialect, probe: Probe, words: TextCodec, inputs: Inputs) -> None:
        self.server, self.probe, self.words, self.inputs = server, probe, words, inputs
        self.exchanges: list[Exchange] = []
        self.flaws: Counter[Flaw] = Counter()
        self.positions = 0
        self.other_stops: set[int] = set()
        self.as_text: set[int] = set()
        """The cases that are decoded from their text though it takes ids: a server may cut only what it tokenizes."""
        self.chats: dict[tuple[int, ...], Chat] = {}
        """For a server of chats: those that are known to give these ids."""
        self.template_arguments: dict[str, Any] = {}

    def prompt(self, case: int, ids: list[int]) -> list[int] | str | Chat | None:
        """What makes the server run these ids. None where it takes text alone, and no text is sure to give them."""
        if isinstance(self.server, Chats):
            if tuple(ids) not in self.chats and (turn := self.words.as_turn(ids, self.template_arguments)):
                self.chats[tuple(ids)] = Chat([{"role": "user", "content": turn}], None, self.template_arguments)
            return self.chats.get(tuple(ids))
        return ids if self.probe.takes_ids else self._text(case, ids)

    def _text(self, case: int, ids: list[int]) -> str | None:
        return None if self.inputs.case(case).id in self.inputs.disputed else self.words.as_prompt(ids)

    def decode(
        self, pass_id: PassId, asked: Sequence[SequenceOutput], sampling: Sampling, cold: bool
    ) -> list[tuple[SequenceOutput, list[Row]]]:
        """Greedily and all at once."""
        width = self.probe.alternatives if self.probe.logprobs else None
        twice = bool(width) and self.server.misnames
        like = Ask("", sampling, 0 if twice else width, cold)
        asks = [self._ask(item, like, alone=len(asked) == 1 and cold) for item in asked]
        # The second run finds the first in the cache, so the one that shows more goes first.
        wider = self.server.send([replace(ask, alternatives=width) for ask in asks]) if twice else []
        replies = self.server.send(asks)
        found = []
        for row, (item, reply) in enumerate(zip(asked, replies, strict=True)):
            vetted = vet(reply, item.prompt(self.inputs), asks[row].alternatives, self.words)
            if reply.parsed and vetted.inferred:
                continue
            if wider:
                self._add_alternatives(vetted, reply, wider[row])
                reply.cached = wider[row].cached
            self.flaws += vetted.flaws
            self.positions += len(vetted.tokens) * self.probe.logprobs
            item = self._item(pass_id, item, row, reply, vetted, sampling)
            found.append((item, [*vetted.rows[: len(item.tokens)], Row()][: len(item.targets)]))
        return found

    def generate(self, cases: list[SequenceOutput], sampling: Sampling, paths: list[Path]) -> list[SequenceOutput]:
        """Sample. Only the tokens are kept: a server may give log-probabilities from after its filters."""
        naming = None if self.server.lists_ids else int(bool(self.probe.alternatives) and not self.server.misnames)
        like = Ask("", sampling, naming if self.probe.logprobs else None)
        asks = [
            self._ask(item, replace(like, sampling=replace(sampling, seed=sampling.seed + row)))
            for row, item in enumerate(cases)
        ]
        items = []
        for row, (item, reply) in enumerate(zip(cases, self.server.send(asks), strict=True)):
            vetted = vet(reply, item.prompt(self.inputs), None, self.words)
            if reply.cut or (vetted.inferred and (reply.text or reply.parsed)):
                raise UnreadableError
            items.append(self._item("sampled", item, row, reply, replace(vetted, inferred=False), sampling))
        return items

    def score(self, case: int, places: Sequence[int]) -> dict[int, Row]:
        """By position: all of a case where the server scores prompts, and otherwise these, a request for each."""
        ids, width = self.inputs.case(case).ids, self.probe.alternatives
        rows: dict[int, Row] = {}
        for place in [len(ids) - 1] if self.probe.scores_prompt else places:
            if (prompt := self.prompt(case, ids[: place + 1])) is None:
                continue
            (reply,) = self.server.send([Ask(prompt, ONE_TOKEN, width, not rows, self.probe.scores_prompt)])
            self._keep("forward", case, place + 1, reply)
            if len(reply.prompt_steps) == place:
                start = self.inputs.case(case).start
                rows |= {at: self._row(step, None) for at, step in enumerate(reply.prompt_steps) if at >= start}
            step = reply.steps[0] if reply.steps else Step()
            rows[place] = self._row(step, None if self.server.misnames else self.words.identify(step.token))
        return rows

    def _ask(self, item: SequenceOutput, like: Ask, alone: bool = False) -> Ask:
        ids = item.prompt(self.inputs)
        plain = (
            alone
            and item.case in self.as_text
            and not isinstance(self.server, Chats)
            and not self.words.added & set(ids[1:])
        )
        prompt = (self._text(item.case, ids) if plain else None) or self.prompt(item.case, ids)
        assert prompt is not None
        return replace(like, prompt=prompt, sampling=item.sampling or like.sampling, late=item.request == JOINING)

    def _row(self, step: Step, token: int | None) -> Row:
        row, flaw = vet_step(step, token, self.probe.alternatives, self.words)
        self.flaws.update([flaw] if flaw else [])
        self.positions += 1
        return self._checked(row)

    def _checked(self, row: Row) -> Row:
        if any(not -1 <= token < self.inputs.vocab_size for token, _ in row.alternatives):
            raise ParityError(
                f"the vocabularies do not match: the server lists a token outside 0 to {self.inputs.vocab_size - 1}; "
                "set model to the one that it serves"
            )
        return row

    def _add_alternatives(self, vetted: Vetted, plain: Reply, wide: Reply) -> None:
        """They come from another run, which holds as far as it surely chose the same tokens."""
        for token, row, step in zip(vetted.tokens, vetted.rows, wide.steps, strict=False):
            found, flaw = vet_step(step, None, self.probe.alternatives, self.words)
            row.alternatives, own = found.alternatives, dict(found.alternatives).get(token, math.nan)
            row.chosen = own if math.isnan(row.chosen) else row.chosen
            if wide.text != plain.text and not all(value < own for name, value in row.alternatives if name != token):
                break
            if flaw or self.words.identify(step.token) != token:
                vetted.flaws[flaw or "misnamed"] += 1

    def _item(
        self, pass_id: PassId, asked: SequenceOutput, row: int, reply: Reply, vetted: Vetted, sampling: Sampling
    ) -> SequenceOutput:
        self._keep(pass_id, asked.case, len(asked.prompt(self.inputs)), reply).garbled = vetted.garbled
        for each in vetted.rows:
            self._checked(each)
        sampling = asked.sampling or sampling
        item = item_of(asked, row, Generation(vetted.tokens), sampling, self.inputs)
        if vetted.inferred:  # a text may split into more or fewer tokens than it was made of
            item.inferred, item.broken = True, BROKEN in reply.text
            excess = (reply.generated or sampling.max_tokens) - sampling.max_tokens
            if excess > 0:
                item.ending = "overrun" if item.tokens else item.ending
            elif item.ending == "overrun" or (item.tokens and not (reply.stopped or excess or item.broken)):
                item.ending = "complete"
        elif item.ending == "silent" and reply.cut:
            item.ending = "complete"
        elif item.ending == "silent" and self.words.ends & set(item.tokens[-1:]):
            self.other_stops.add(item.tokens[-1])
            item.ending = "complete"
        return item

    def _keep(self, pass_id: PassId, case: int, sent: int, reply: Reply) -> Exchange:
        counts: dict[str, Any] = {"counted": reply.prompt_tokens, "cached": reply.cached, "drafts": reply.drafts}
        self.exchanges.append(Exchange(pass_id=pass_id, case=case, sent=sent, nonfinite=nonfinite(reply), **counts))
        return self.exchanges[-1]


class UnreadableError(Exception):
    """A sampled text does not say which tokens were drawn: a sampler also splits words as no tokenizer would."""
