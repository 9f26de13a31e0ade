"""Tell a block that is wrong from one whose output the port only defines otherwise, and judge that with the next."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.techniques.blocks.errors import Compared, candidate_errors
from parity_lib.techniques.blocks.evidence import Block, Blocks
from parity_lib.techniques.blocks.measure import BlockMeasurement
from parity_lib.techniques.blocks.parameters import BlockThresholds
from parity_lib.techniques.blocks.slices import failing_blocks, in_another_basis

MOST_MERGES = 4
FITS_BETTER = 0.95
FEWEST_POSITIONS, MOSTLY_OFFSET = 8, 0.25
"""An offset is told from other errors on so many positions, where it leaves at most this share of them."""


def settle(work: BlockMeasurement) -> Blocks:
    """Once its visits are waiting, or made."""
    work.make()
    thresholds, first = BlockThresholds(), work.blocks()
    at_first = failing_blocks(first, work.precision, thresholds)
    blocks, failing = first, {each.block for each in at_first}
    for _ in range(MOST_MERGES):
        if not (failing and (found := _defined_otherwise(work, failing))):
            break
        blocks = _with_merged(work, work.merged | found)
        failing = {each.block for each in failing_blocks(blocks, work.precision, thresholds)}
    # If a block that passed now fails, what was merged into it was no convention.
    newly = failing - {each.block for each in at_first}
    if failing and work.merged and (newly or in_another_basis(first, at_first, thresholds)):
        blocks = _with_merged(work, frozenset())
    work.forget()
    return blocks


def _with_merged(work: BlockMeasurement, merged: frozenset[str]) -> Blocks:
    work.merged = merged
    work.make(work.visits())
    return work.blocks()


def _defined_otherwise(work: BlockMeasurement, failing: set[Block]) -> set[str]:
    """A faulty output misleads the candidate's next block too, so the reference fits that better if it is misled.

    If it fits better when it is not, the port only rescales that output, or ends the block elsewhere.
    """
    if found := {block.name for block in failing if _is_rescaled_or_offset(work, block)}:
        return found
    unpatched = work.merged | {each.name for each in failing}
    jobs = [partial(candidate_errors, seen=each, unpatched=unpatched) for each in work.seen]
    free: list[dict[Block, Compared]] = []
    work.make([work.visit(work.exact, lambda: jobs, free.extend)])
    return {name for index, each in enumerate(free) for name in _misleading(work, index, each, failing)}


def _is_rescaled_or_offset(work: BlockMeasurement, block: Block) -> bool:
    """A norm undoes a scale and may undo a mean, and a bias can be added anywhere before it is used."""
    sequences = (at for at, each in enumerate(work.errors) if block in each)
    longest = max(sequences, key=lambda at: len(work.seen[at].span.ids))
    found, floor = work.errors[longest][block], work.floor(longest, block)
    if found.rescaled or block.kind == "head" or len(floor) < FEWEST_POSITIONS:
        return found.rescaled
    limit, rest = BlockThresholds().block_ratio[work.precision], found.without_offsets
    passes_without = np.quantile(rest / floor, 0.9) < limit**2 < _median(found.error / floor)
    return bool(passes_without and _median(rest / found.error) < MOSTLY_OFFSET)


def _misleading(
    work: BlockMeasurement, sequence: int, free: dict[Block, Compared], failing: set[Block]
) -> Iterator[str]:
    """At most one in each layer: the others may fail only because of it."""
    patched, settled = work.errors[sequence], False
    upstream: list[Block] = []
    for block in (each for each in patched if each in free and each.name not in work.merged):
        floor = work.floor(sequence, block)
        better = _median((free[block].error + floor) / (patched[block].error + floor)) < FITS_BETTER
        if better and upstream and not settled:
            yield max(upstream, key=lambda each: _median(patched[each].error)).name
            settled = True
        if block.kind != "block":
            upstream, settled = [], False
        if block in failing and not better:
            upstream.append(block)


def _median(values: Array) -> float:
    return float(np.median(np.nan_to_num(values, nan=1.0)))
