"""Plan the added cases from the model's config. This runs where the tokenizer is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import AddedCase, Inputs
from parity_lib.runtime.boundaries import Boundary, boundaries_of
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tokens import chats
from parity_lib.runtime.tokens.encoding import encode_case, load_tokenizer, longest_sequence, pieces
from parity_lib.techniques.coverage import texts
from parity_lib.techniques.coverage.chats import add_chats
from parity_lib.techniques.coverage.evidence import CHAT, CROSSING, ECHO, ESSAY, LEDGER, LONG, PLAN, ROW, SHORTEST, Plan
from parity_lib.workloads import Case, Workload

LONG_PROMPT, FURTHEST, WIDEST = 2100, 8192, 36
"""By default: a prompt past a prefill chunk of 2,048, the last boundary that is crossed, and a batch past 32."""
PAST, BEFORE, STEPS = 48, 6, 16
"""In tokens: the least that a prompt goes past a boundary, where one stops short of it, and what each decodes."""
GROWTH = (512, 1024)
ROW_LENGTHS = (9, 4, 17, 6, 33, 5, 12, 3, 7, 20, 8, 10)
LEDGERS, LEDGER_TOKENS, ECHO_TOKENS, ESSAY_TOKENS = 8, 24, 12, 200
SPACING = 29
"""Between the scored positions of a long case, away from its boundaries. A prime meets every place in a tile."""
KEPT_LOGITS, LONG_ANSWER_ROWS = 2**25, 1500


@dataclass(frozen=True)
class Wishes:
    quick: bool
    context: int | None
    batch: int | None
    max_tokens: int
    seed: int


def with_added_cases(
    _runner: Runner, inputs: Inputs, workload: Workload, checkpoint: Checkpoint, wishes: Wishes
) -> Inputs:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    config, tokenizer = config.get_text_config(), load_tokenizer(checkpoint)
    planner = _Planner(inputs, workload, tokenizer, wishes, longest_sequence(config, tokenizer, inputs.task))
    boundaries, batch = boundaries_of(config), wishes.batch or (0 if wishes.quick else WIDEST)
    planner.add_lengths(boundaries)
    if inputs.task == "causal":
        planner.add_prompts(batch)
        if not wishes.quick:
            add_chats(inputs, workload, tokenizer, CHAT)
    for number, case in enumerate(inputs.added, len(inputs.cases)):
        case.group, case.pieces = number, pieces(tokenizer, case.ids)
    pad = getattr(config, "pad_token_id", None)
    return PLAN.put(inputs, Plan(quick=wishes.quick, boundaries=boundaries, room=planner.room, batch=batch, pad=pad))


class _Planner:
    def __init__(self, inputs: Inputs, workload: Workload, tokenizer: Any, wishes: Wishes, context: int) -> None:
        self.inputs, self.workload, self.tokenizer, self.wishes = inputs, workload, tokenizer, wishes
        if (wishes.context or 0) > context:
            raise ParityError(f'"context" is {wishes.context:,}, beyond the model\'s context of {context:,}; lower it')
        self.causal = inputs.task == "causal"
        self.steps = STEPS if self.causal else 0
        # Some encoders have two positions that no token can use, and their tokenizers may not say so.
        self.room = min(context - 2 * (not self.causal), (wishes.context or context) + self.steps)

    def add_lengths(self, boundaries: list[Boundary]) -> None:
        wishes, longest = self.wishes, self.room - self.steps
        within = [
            each for each in boundaries if each.length < (longest if wishes.context else min(longest, FURTHEST + 1))
        ]
        scored = max(len(case.ids) for case in self.inputs.cases)
        wanted = [length for each in within if (length := each.length + max(PAST, each.length // 8)) > scored]
        wanted += [wishes.context] if wishes.context else [] if wishes.quick else [LONG_PROMPT]
        lengths = {min(max(wanted), longest)} if wanted else set()
        for switch in (each for each in within if each.rescales):  # a longer case says nothing of the frequencies below
            lengths |= (
                {max(under)} if (under := [each for each in wanted if each + self.steps <= switch.length]) else set()
            )
        for length in sorted(each for each in lengths if each > 0):
            case = self._add(f"long-{length}", LONG, self._ledger(length))
            case.decode = self.causal and all(each.decodes or length + STEPS <= each.length for each in within)
            case.rows = _rows(len(case.ids), within) if self.inputs.task != "classifier" else []
        edges = {each.length for each in within if each.decodes}
        steady = min([longest, *(each.length - STEPS for each in within if each.rescales)])
        if not wishes.quick:  # a cache that doubles, or that grows by blocks, does so at a power of two
            edges |= set([each for each in GROWTH if each < steady][-1:])
        for length in sorted(edges) if self.causal else ():
            if length > BEFORE and not self._crossed(length):
                self._add(f"crossing-{length}", CROSSING, self._ledger(length - BEFORE))
        if not wishes.quick:
            opening = self._cut(texts.openings(wishes.seed, 1)[0], "", 3)
            starts = [opening[:length] for length in (1, 2, 3)] if self.causal else [opening]
            for ids in [opening] if self.workload.as_chats else starts:
                self._add(f"shortest-{len(ids)}", SHORTEST, ids)

    def _crossed(self, length: int) -> bool:
        """Whether the workload's own prompts decode past it."""
        decoded = (case for case in self.inputs.cases if case.decode)
        return any(len(case.ids) < length < len(case.ids) + self.wishes.max_tokens - 2 for case in decoded)

    def add_prompts(self, batch: int) -> None:
        wishes = self.wishes
        rows = max(batch, bool(self.inputs.added) if wishes.quick else len(ROW_LENGTHS))
        for row, text in enumerate(texts.openings(wishes.seed, rows)):
            length = min(ROW_LENGTHS[row % len(ROW_LENGTHS)] + row // len(ROW_LENGTHS), self.room // 2)
            self._add(f"row-{row}", ROW, self._cut(text, "", length + self._overhead))
        for row, word in enumerate(() if wishes.quick else texts.ECHOES):
            self._add(
                f"echo-{row}",
                ECHO,
                self._cut(word * ECHO_TOKENS, "", min(ECHO_TOKENS, self.room // 2) + self._overhead),
            )
        if not wishes.quick:
            text = " ".join(texts.openings(wishes.seed + 1, 6))
            self._add("essay", ESSAY, self._cut(text, "", min(ESSAY_TOKENS, self.room // 2) + self._overhead))
        stride = math.ceil(LONG_ANSWER_ROWS * self.inputs.vocab_size / KEPT_LOGITS) | 1
        for row in range(0 if wishes.quick else LEDGERS):
            text = texts.ledger(f"{wishes.seed} answer {row}", 4 * LEDGER_TOKENS)[0]
            length = min(LEDGER_TOKENS + 3 * row, self.room // 2) + self._overhead
            self._add(f"ledger-{row}", LEDGER, self._cut(text, "", length)).stride = stride

    def _add(self, name: str, kind: str, ids: list[int]) -> AddedCase:
        while any(case.id == name for case in self.inputs.cases):
            name += "+"
        self.inputs.added.append(AddedCase(id=name, kind=kind, ids=ids, decode=self.causal))
        return self.inputs.added[-1]

    def _ledger(self, length: int) -> list[int]:
        text, question = texts.ledger(f"{self.wishes.seed} {length}", length)
        return self._cut(text, question if length > 2 * len(self._encode(question)) else "", length)

    @property
    def _overhead(self) -> int:
        return len(self._encode(".")) if self.workload.as_chats else 0

    def _encode(self, text: str) -> list[int]:
        given: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
        case = Case(id="added", **given if self.workload.as_chats else {"prompt": text})
        case = case.with_defaults(self.inputs.template_defaults | self.workload.chat_template_kwargs)
        now = (chats.days_around(self.tokenizer) or [chats.FIXED_DATE])[0]
        ids = encode_case(case, self.tokenizer, self.inputs.task, self.wishes.seed, now).ids
        return [token % self.inputs.vocab_size for token in ids] if self.causal else ids

    def _cut(self, text: str, ending: str, length: int) -> list[int]:
        """The text is cut, and not its ids, so that a server which takes only text can be sent the case."""
        body, kept = self.tokenizer.encode(text, add_special_tokens=False), length
        for _ in range(4):
            ids = self._encode((self.tokenizer.decode(body[:kept]).strip("\ufffd ") or text[0]) + ending)
            if len(ids) == length:
                break
            kept = max(kept + length - len(ids), 1)
        return ids if len(ids) <= length or self.workload.as_chats else ids[: length - 1] + ids[-1:]


def _rows(length: int, boundaries: Sequence[Boundary]) -> list[int]:
    """Those around each boundary and each place where an engine may begin a new chunk, the tail, and a few between."""
    rows = {*range(0, length, SPACING), *range(length - 32, length)}
    rows |= {row for each in boundaries for row in range(each.length - 8, each.length + 32)}
    rows |= {row for edge in range(256, length, 256) for row in range(edge - 1, edge + 3)}
    return sorted(row for row in rows if 0 <= row < length)
