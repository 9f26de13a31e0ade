"""The long end of a decoding workload: a few long generations, and one that crosses a chosen position."""

from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import TORCH
from parity_lib.evidence.inputs import Inputs
from parity_lib.settings import Settings
from parity_lib.workloads import Case, Workload

BRANCHES = 3
RUN_UP = 8
"""Tokens that are generated before the position is reached."""
FILLER = "Entry {}: the night shift found nothing to report."


def crossing_id(position: int) -> str:
    return f"across-{position}"


def with_crossing(workload: Workload, checkpoint: Checkpoint, settings: Settings) -> Workload:
    """Add the first prompt again, behind filler. Where the model's context is too short, the report says so."""
    config = checkpoint.config.get("text_config", checkpoint.config)
    context = config.get("max_position_embeddings") or config.get("n_positions")
    prompts = [case for case in workload.cases if case.decode is not False]
    if settings.cross is None or not prompts or checkpoint.task != "causal":
        return workload
    length = max(settings.cross - min(RUN_UP, settings.most_tokens // 2), 1)
    if context and length + settings.most_tokens > context:
        return workload
    filler = Case(id="filler", prompt="\n".join(map(FILLER.format, range(1, length // 4 + 2))), length=max(length, 2))
    parts = Workload(name=workload.name, cases=[filler, prompts[0]], available=2)
    with open_session(TORCH, "model") as session:
        padding, prompt = (case.ids for case in session.encode(parts, checkpoint, 0, settings.seed).cases)
    padded = Case(
        id=crossing_id(settings.cross), ids=padding[: max(length - len(prompt), 0)] + prompt[-length:], decode=True
    )
    return Workload(name=workload.name, cases=[*workload.cases, padded], available=workload.available + 1)


def lengthen(inputs: Inputs, max_tokens: int, long_tokens: int, cross: int | None) -> None:
    """Give the branches and the padded prompt their own lengths. Cases of one length share their batches."""
    padded = [case for case in inputs.cases if cross and case.id == crossing_id(cross)]
    others = [case for case in inputs.cases if case.decode and case not in padded]
    for case in others[:BRANCHES] if long_tokens > max_tokens else []:
        case.max_tokens = long_tokens
    # Every row of a batch is as wide as its longest, so the padded prompt gets one companion and no more.
    for case in padded + others[BRANCHES:][-1:] if padded else []:
        case.max_tokens = max(max_tokens, min(long_tokens, 3 * RUN_UP))
