"""The long end of a decoding workload: a few long generations, and one that crosses a chosen position."""

import sys

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.settings import Settings
from parity_lib.runtime.checkpoint import TORCH, Checkpoint
from parity_lib.runtime.host import open_worker
from parity_lib.workloads import Case, Workload

BRANCHES = 3
CROSSING_TOKENS = 24
"""What is decoded from the padded prompt, if `long_tokens` allows it. A third comes before the position."""
FILLER = "Entry {}: the night shift found nothing to report."


def crossing_id(position: int | None) -> str | None:
    return None if position is None else f"across-{position}"


def context_length(checkpoint: Checkpoint) -> int:
    config = checkpoint.config.get("text_config", checkpoint.config)
    return config.get("max_position_embeddings") or config.get("n_positions") or sys.maxsize


def _crossing_tokens(max_tokens: int, long_tokens: int | None) -> int:
    return max(max_tokens, min(long_tokens or 0, CROSSING_TOKENS))


def with_crossing(workload: Workload, checkpoint: Checkpoint, settings: Settings) -> Workload:
    """Add the first prompt again, behind filler. Where the model's context is too short, the report says so."""
    prompts, name = [case for case in workload.cases if case.decode is not False], crossing_id(settings.cross)
    if settings.cross is None or name is None or not prompts or checkpoint.task != "causal":
        return workload
    tokens = _crossing_tokens(settings.max_tokens, settings.long_tokens)
    length = max(settings.cross - min(tokens, CROSSING_TOKENS) // 3, 1)
    if length + tokens > context_length(checkpoint) or any(case.id == name for case in workload.cases):
        return workload
    filler = Case(id="filler", prompt="\n".join(map(FILLER.format, range(1, length // 4 + 2))), length=max(length, 2))
    parts = workload.model_copy(update={"cases": [filler, prompts[0]], "available": 2})
    with open_worker(TORCH, "model") as worker:
        padding, prompt = (case.ids for case in worker.encode(parts, checkpoint, 0, settings.seed).cases)
    padded = Case(id=name, ids=padding[: max(length - len(prompt), 0)] + prompt[-length:], decode=True)
    return workload.model_copy(update={"cases": [*workload.cases, padded], "available": workload.available + 1})


def lengthen(
    inputs: Inputs, checkpoint: Checkpoint, max_tokens: int, long_tokens: int | None, cross: int | None
) -> None:
    """Give the branches and the padded prompt their own lengths, as far as the context has room after any prompt."""
    padded = [case for case in inputs.cases if case.id == crossing_id(cross)]
    others = [case for case in inputs.cases if case.decode and case not in padded]
    room = context_length(checkpoint) - max((len(case.ids) for case in others), default=0)
    long_tokens = min(long_tokens or 0, room)
    for case in others[:BRANCHES] if long_tokens > max_tokens else []:
        case.max_tokens = long_tokens
    # Cases of one length share their batches, whose rows are all as wide as the widest. So it gets one companion.
    for case in padded + others[BRANCHES:][-1:] if padded else []:
        case.max_tokens = _crossing_tokens(max_tokens, long_tokens)
