"""How long an added answer can be, and how it is kept from ending early."""

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.runtime.asking import STOP_IDS, Asking
from parity_lib.techniques.coverage.evidence import plan_of


def steady_length(inputs: Inputs) -> int:
    """The longest sequence that fits, and that keeps RoPE's first frequencies."""
    room = plan_of(inputs).room
    return min(room, inputs.rope_switch or room)


def room_after(inputs: Inputs, kind: str) -> int:
    """The most tokens that may follow any added case of this kind."""
    return max(steady_length(inputs) - max(len(inputs.case(case).ids) for case in inputs.added_of(kind)), 1)


def unlikely_stop(inputs: Inputs) -> tuple[int, ...]:
    """In place of the model's stop tokens. Code may count on there being one, to pad with."""
    pad = plan_of(inputs).pad
    return (
        pad
        if pad is not None and 0 <= pad < inputs.vocab_size and pad not in inputs.stop_ids
        else inputs.vocab_size - 1,
    )


def endless(asking: Asking) -> tuple[int, ...]:
    return unlikely_stop(asking.inputs) if STOP_IDS in asking.able else asking.greedy.stop_ids
