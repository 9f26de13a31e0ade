"""Which blocks are off at more positions than rounding explains."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from parity_lib.common.arrays import Array
from parity_lib.common.precision import Precision
from parity_lib.core.passes import FORWARD
from parity_lib.core.plugins import known_passes
from parity_lib.techniques.blocks.evidence import Block, Blocks
from parity_lib.techniques.blocks.parameters import BlockThresholds

BANDS = (64, 128, 256)


@dataclass(frozen=True)
class Failing:
    """A block, in the slice of the positions that shows its fault best."""

    block: Block
    where: str
    sequence: int
    """The one that has the most of the positions that are off."""
    off: int
    positions: int
    ratio: float
    """The median among those that are off."""


def _slices(blocks: Blocks) -> tuple[dict[str, Array], Array]:
    """The positions of each, by its words, and the sequence of each position."""
    sequences = blocks.sequences
    owner = np.repeat(range(len(sequences)), [each.length for each in sequences])
    position = np.concatenate([np.arange(each.length) for each in sequences])
    passes, step = (
        np.array([each.pass_id for each in sequences])[owner],
        position >= np.array([each.prompt for each in sequences])[owner],
    )
    slices = {"": position >= 0}
    for pass_id in dict.fromkeys(passes):
        name = known_passes()[pass_id].name
        slices[f" of the {name}" if pass_id == FORWARD.id else f" of the prompts in {name}"] = (
            passes == pass_id
        ) & ~step
        slices[f" of the steps in {name}"] = (passes == pass_id) & step
    slices |= {
        f' of case "{each.case}"': owner == at for at, each in enumerate(sequences) if each.pass_id == FORWARD.id
    }
    slices |= {f" from {start} on": position >= start for start in BANDS}
    distinct = {rows.tobytes(): words for words, rows in reversed(slices.items()) if rows.any()}
    return {words: rows for words, rows in slices.items() if words in distinct.values()}, owner


def gross_positions(blocks: Blocks, precision: Precision, thresholds: BlockThresholds) -> Array:
    """Far over the limit, and over it even beside the block's worst floor, as at the edge of a tile."""
    least = thresholds.block_ratio[precision] * np.maximum(thresholds.gross, blocks.peaks)
    return np.nan_to_num(blocks.ratios) > least[:, None]


def failing_blocks(blocks: Blocks, precision: Precision, thresholds: BlockThresholds) -> list[Failing]:
    """A binomial test, since rounding has heavy tails and a count does not feel them. In the order of running."""
    (slices, owner), ratios = _slices(blocks), blocks.ratios
    off, members = np.nan_to_num(ratios) > thresholds.block_ratio[precision], np.array([*slices.values()], int).T
    counts, totals = off @ members, ~np.isnan(ratios) @ members
    routed = np.array([[each.experts and precision != "float32"] for each in blocks.blocks])
    chances = special.bdtrc(counts - 1, totals, np.where(routed, thresholds.experts_off, thresholds.block_off))
    shown = chances < thresholds.block_false_alarm / chances.size
    gross = gross_positions(blocks, precision, thresholds) & ~routed
    found = []
    for row in np.flatnonzero(shown.any(axis=1) | (gross.sum(axis=1) > 1)):
        shares = np.where(shown[row], counts[row] / np.maximum(totals[row], 1), 0)
        best = int(np.argmax(shares >= 0.7 * shares.max()))  # a narrower slice is named only if it is much clearer
        where, there = [*slices][best], off[row] & members[:, best].astype(bool)
        there = there if shown[row].any() else gross[row]
        sequence, ratio = int(np.bincount(owner[there]).argmax()), float(np.median(ratios[row, there]))
        found.append(Failing(blocks.blocks[row], where, sequence, int(there.sum()), int(totals[row, best]), ratio))
    return found


def all_clear(blocks: Blocks, precision: Precision, thresholds: BlockThresholds) -> bool:
    """Whether they would pass under any higher floor too. It may have lower `peaks`, so those excuse nothing."""
    gross = np.nan_to_num(blocks.ratios) > thresholds.block_ratio[precision] * thresholds.gross
    return not (gross.any() or failing_blocks(blocks, precision, thresholds))


def in_another_basis(blocks: Blocks, failing: list[Failing], thresholds: BlockThresholds) -> bool:
    """A port may rotate or scale its whole residual stream, and then the reference cannot take its hidden states."""
    errors = blocks.usual * blocks.floors
    ends = (errors[row] for row, each in enumerate(blocks.blocks) if each.layer is None)
    layers = {each.block.layer for each in failing} - {None}
    return max(ends, default=0) > thresholds.another_basis and 2 * len(layers) > blocks.layers


def standing_out(failing: list[Failing]) -> list[Failing]:
    """A third of the way to the worst, on a log scale: beside a gross fault, a slight one comes second."""
    worst = min(max((each.ratio for each in failing), default=1), 1e6)
    return [each for each in failing if each.ratio**3 >= worst]
