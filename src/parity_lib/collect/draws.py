"""While the reference's whole logits are at hand, reduce a sample to its draws."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from parity_lib.arrays import Array
from parity_lib.evidence.draws import Draws, DrawTaker
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Block, Item
from parity_lib.precision import EPSILON, Precision
from parity_lib.thresholds import Thresholds


def drafter_path(folder: Path, number: int) -> Path:
    return folder / f"drafter-{number}.safetensors"


def drafter_logits(folder: Path | None, items: list[Item]) -> Iterator[Array | None]:
    """For each generation, if the candidate's drafter scored them all."""
    paths = [drafter_path(folder, item.key) for item in items] if folder else []
    if paths and all(path.exists() for path in paths):
        return (load_file(path)["logits"] for path in paths)
    return repeat(None, len(items))


def take_draws(
    block: Block, reference: Iterable[Array], drafter: Iterable[Array | None], inputs: Inputs, precision: Precision
) -> Draws:
    """`reference` and `drafter` give the logits of each generation in turn."""
    assert block.sampling is not None
    taker, slacks = DrawTaker(inputs.width, block.sampling), iter(_slack(block, precision))
    for item, logits, drafted in zip(block.items, reference, drafter, strict=True):
        for step, token in enumerate(item.targets):
            before = item.prompt(inputs) + item.tokens[:step]
            taker.add(logits[step], before, token, next(slacks), None if drafted is None else drafted[step])
    return taker.draws()


def _slack(block: Block, precision: Precision) -> Array:
    """At each step, the widest gap that rounding can overturn between two tokens at the edge of a filter."""
    thresholds, floor = Thresholds(), block.floor
    # Unlike a fork, an edge may lie far down the vocabulary, where the floor's error is that of all logits.
    measured = np.sqrt(np.maximum(floor.gap, 2 * floor.bands.mean(axis=1)), dtype=float)
    size = np.abs(np.nan_to_num(block.reference.top_logits[:, 0])).clip(*thresholds.logit_range[precision])
    usual = np.maximum(np.quantile(measured, thresholds.tie_quantile), EPSILON[precision] * size)
    return thresholds.ratio[precision] * np.maximum(measured, usual)
