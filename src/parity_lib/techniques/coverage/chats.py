"""The chats that both sides render, as far as the reference's template has what they need."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import AddedCase, Inputs
from parity_lib.runtime.tokens import chats, influence
from parity_lib.runtime.tokens.encoding import encode_case
from parity_lib.workloads import Case, Workload, built_in

OPTIONAL = ('"tool_call_id" in a turn', '"name" in a turn')


def add_chats(inputs: Inputs, workload: Workload, tokenizer: Any, kind: str) -> None:
    def encode(case: Case, now: Any = chats.FIXED_DATE) -> list[int]:
        return encode_case(case, tokenizer, "causal", 0, now).ids

    for case in _renderable(workload, tokenizer, encode) if tokenizer.chat_template else ():
        inputs.added.append(AddedCase(id=case.id, kind=kind, ids=encode(case), source=case))
        if days := chats.days_around(tokenizer):
            inputs.on_other_days[case.id] = [encode(case, day) for day in days]


def _renderable(workload: Workload, tokenizer: Any, encode: influence.Encode) -> Iterator[Case]:
    """Engines differ in what they do with a part that the template passes over, and none of them is wrong."""
    for case in built_in.chats():
        with suppress(ParityError):
            encode(case := case.with_defaults(workload.chat_template_kwargs))
            own = {f'the template argument "{name}"' for name in workload.chat_template_kwargs}
            unread = set(influence.unread_fields([case], encode)) - own - set(OPTIONAL)
            switches = chats.free_arguments(tokenizer)
            if unread <= {f'the template argument "{name}"' for name in switches}:
                yield case.with_defaults(influence.template_defaults([case], switches, encode))
