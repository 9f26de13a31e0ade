"""The added passes, and what is kept of their plan."""

from pydantic import BaseModel

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.passes import PassSpec
from parity_lib.core.slots import Slot
from parity_lib.runtime.boundaries import Boundary

LONG, CROSSING, SHORTEST = "long", "crossing", "shortest"
LEDGER, ROW, ECHO, ESSAY, CHAT = "ledger", "row", "echo", "essay", "chat"
"""The kinds of added case."""
JOINING = "joining"
"""The kind of request that is to enter a batch which is under way."""


def _added(id: str, name: str, **more: object) -> PassSpec:
    return PassSpec.model_validate({"id": id, "name": name, "kind": "greedy", "added": True} | more)


LONG_FORWARD = _added("long-forward", "long and short forward passes", kind="prefill")
LONG_DECODING = _added("long-decoding", "decoding from long and short prompts")
WIDE = _added("wide", "decoding in a wide batch")
LONG_ANSWERS = _added("long-answers", "long answers")
PADDED = _added("padded", "padded batches", kind="prefill", role="probe")


class Plan(BaseModel):
    quick: bool
    boundaries: list[Boundary]
    room: int
    """The longest that a prompt and its answer may be."""
    batch: int
    """The widest to try."""
    pad: int | None = None


PLAN = Slot[Plan | None]("coverage", Plan | None)
NOTHING_ADDED = Plan(quick=True, boundaries=[], room=0, batch=0)


def plan_of(inputs: Inputs) -> Plan:
    return PLAN.of(inputs) or NOTHING_ADDED
