"""A recording as the reference. It cannot score new tokens, so decoding is compared up to the first fork."""

from itertools import accumulate

import numpy as np

from parity_lib.errors import ParityError
from parity_lib.evidence.cycles import cycles_of
from parity_lib.evidence.floor import float32_floor
from parity_lib.evidence.records import PROBES, SCORING, Block, Item, Mode, Recording, Run, Rung, Section
from parity_lib.evidence.trace import ANY_STOP, Errors, Trace, estimate
from parity_lib.precision import Precision
from parity_lib.settings import Settings


def rung_from_recordings(run: Run, reference: Recording, settings: Settings) -> Rung:
    if not reference.reorderings:
        raise ParityError(
            f"the reference was recorded with {reference.side.engine}, and has no floor; "
            f"make it with `parity record {'laya' if reference.inputs.task == 'decision' else 'torch'}`"
        )
    if run.reuse is not None:
        raise ParityError("the reference must score the prompts that a cache was sent, so it cannot be a recording")
    exact, stock = _run_in(reference, "float32"), _run_in(reference, run.precision)
    reorderings = {"forward": reference.reorderings, "action": reference.action_reorderings}

    blocks = []
    for section in (section for section in run.sections if section.mode not in PROBES):
        scored: Mode = section.mode if section.mode in SCORING else "forward"
        exact_trace, stock_trace = _trace(exact.section(scored)), _trace(stock.section(scored))
        if run.precision == "float32":
            floor = float32_floor(*(estimate(exact_trace, trace) for trace in reorderings[scored]))
        else:
            floor = estimate(exact_trace, stock_trace)
        if section.mode in SCORING:
            block = Block(mode=scored, items=section.items, reference=exact_trace, floor=floor, stock=stock_trace)
            block.candidate = section.trace
        else:
            section = _with_overruns(section, run)
            block = _up_to_first_fork(section, exact.sections[1], floor, reference.inputs.stop_ids)
        block.stock_finite = bool(stock_trace.usable.all())
        if block.candidate is not None:
            block.error = estimate(block.reference, block.candidate)
        if (same_mode := stock.section(section.mode)) and block.items == section.items:
            block.stock_items = same_mode.items
        blocks.append(block)
    return run.rung(blocks, weights="original" if settings.budget is None else "unknown", exact=False)


def _run_in(reference: Recording, precision: Precision) -> Run:
    for run in reference.runs:
        if run.precision == precision:
            return run
    raise ParityError(f"the reference was not recorded in {precision}; record it again with --dtype {precision}")


def _trace(section: Section | None) -> Trace:
    assert section is not None and section.trace is not None, "a stock engine always shows its logits"
    return section.trace


def _with_overruns(section: Section, run: Run) -> Section:
    """A probe's tokens cannot be scored, but that one went past its stop needs no reference. Its case carries that."""
    probes = (item for probe in run.sections if probe.mode in PROBES for item in probe.items)
    cases = {item.case for item in probes if item.ending == "overrun" and section.mode == "alone"}
    items = [
        item.model_copy(update={"ending": "overrun"}) if item.case in cases and item.ending != "silent" else item
        for item in section.items
    ]
    if cases and not any(item.ending == "overrun" for item in items):
        raise ParityError("the candidate went on past a stop token; judge it against a live reference")
    return section.model_copy(update={"items": items})


def _up_to_first_fork(section: Section, exact: Section, forward_floor: Errors, stop_ids: list[int]) -> Block:
    items: list[Item] = []
    own_rows: list[int] = []
    exact_rows: list[int] = []
    for item, start, other, other_start in zip(
        section.items, _starts(section), exact.items, _starts(exact), strict=False
    ):
        pairs = list(zip(item.targets, other.tokens, strict=False))
        steps = next((step + 1 for step, (own, theirs) in enumerate(pairs) if own != theirs), len(pairs))
        if item.targets[:steps] == other.tokens and steps < len(item.targets) and other.tokens[-1] not in stop_ids:
            raise ParityError(
                f"the reference was recorded for {steps} tokens a prompt, and the candidate for more, which would go "
                "unjudged; record both with the same max_tokens"
            )
        cycles = [(cycle.drafted, cycle.accepted) for cycle in cycles_of(item, 0) if cycle.start < steps]
        cut = {
            "cycles": cycles if item.cycles and steps < len(item.targets) else item.cycles,
            "tokens": item.tokens[:steps],
            "pieces": item.pieces[:steps],
            "logprobs": item.logprobs and item.logprobs[:steps],
        }
        ending = "complete" if item.ending == "silent" and steps < len(item.targets) else item.ending
        items.append(item.model_copy(update=cut | {"ending": ending}))
        own_rows += range(start, start + steps)
        exact_rows += range(other_start, other_start + steps)

    reference = _trace(exact).rows(exact_rows)
    targets = np.array([token for item in items for token in item.targets])
    # A token outside the reference's top ones is at most as likely as the last of them.
    kept = np.where(
        targets[:, None] == ANY_STOP, np.isin(reference.top_ids, stop_ids), reference.top_ids == targets[:, None]
    )
    chosen = np.where(kept, reference.top_logits, reference.top_logits[:, -1:]).max(axis=1)
    return Block(
        mode=section.mode,
        items=items,
        reference=reference.model_copy(update={"target_logits": chosen}),
        floor=forward_floor.averaged(len(targets)),
        candidate=section.trace and section.trace.rows(own_rows),
    )


def _starts(section: Section) -> list[int]:
    return [0, *accumulate(len(item.targets) for item in section.items)]
