"""Where the blocks put a difference: the stages that leave their own floor, and the blocks inside them."""

import numpy as np

from parity_lib.common.precision import Precision
from parity_lib.techniques.blocks.evidence import Block, Blocks
from parity_lib.techniques.blocks.slices import Failing, standing_out
from parity_lib.techniques.blocks.wording import block_name
from parity_lib.techniques.diagnosis.evidence import Activation, Location

LARGEST = 1e15


def locate(blocks: Blocks, failing: list[Failing], precision: Precision) -> Location:
    """`blocks` are those of one sequence."""

    def stage(block: Block) -> int:
        return {"embeddings": 0, "head": blocks.layers + 1}.get(block.kind, (block.layer or 0) + 1)

    ratios = np.zeros((max(blocks.layers, *map(stage, blocks.blocks)) + 1, blocks.log_ratios.shape[1]))
    for block, own in zip(blocks.blocks, np.nan_to_num(blocks.ratios).clip(max=LARGEST), strict=True):
        ratios[stage(block)] = np.maximum(ratios[stage(block)], own)
    ratios[[layer + 1 for layer in blocks.skipped]] = LARGEST
    found = standing_out(failing)
    stages = {*(stage(each.block) for each in found), *(layer + 1 for layer in blocks.skipped)}
    return Location(
        precision=precision,
        case=blocks.sequences[0].case,
        layers=blocks.layers,
        ratios=ratios.astype(np.float32),
        skipped=blocks.skipped,
        failing=sorted(stages),
        hooks=[
            Activation(stage=stage(each.block), module=block_name(each.block), entering=False, ratio=each.ratio)
            for each in found
            if each.block.kind == "block"
        ],
    )
