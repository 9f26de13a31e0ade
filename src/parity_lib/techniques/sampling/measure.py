"""While the reference's whole logits are at hand, reduce a sample to its draws."""

from collections.abc import Iterable

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassComparison
from parity_lib.core.thresholds import Thresholds
from parity_lib.runtime.measurement import Measurement
from parity_lib.techniques.sampling.drafter import drafter_logits
from parity_lib.techniques.sampling.evidence import DRAWS, Draws, DrawTaker


def place_draws(measurement: Measurement, pass_: PassComparison) -> None:
    run, files = measurement.run, measurement.scratch_files
    if measurement.whose != "unknown":
        exact = track(measurement.exact[pass_.pass_id], f"sample in {run.precision}: placing its tokens")
        drafter = drafter_logits(files.folder(run.asked) if files else None, pass_.items)
        DRAWS.put(pass_, take_draws(pass_, (each.logits for each in exact), drafter, measurement.inputs, run.precision))
    # No other run will draw these tokens, so sketches would have nothing to be compared with.
    unsketched = {"sketch": np.empty((len(pass_.floor.kl), 0), np.float32)}
    pass_.reference = pass_.reference.model_copy(update=unsketched)
    pass_.candidate = pass_.candidate and pass_.candidate.model_copy(update=unsketched)


def take_draws(
    pass_: PassComparison,
    reference: Iterable[Array],
    drafter: Iterable[Array | None],
    inputs: Inputs,
    precision: Precision,
) -> Draws:
    """`reference` and `drafter` give the logits of each generation in turn."""
    assert pass_.sampling is not None
    taker, slacks = DrawTaker(inputs.vocab_size, pass_.sampling), iter(_slack(pass_, precision))
    for item, logits, drafted in zip(pass_.items, reference, drafter, strict=True):
        for step, token in enumerate(item.targets):
            before = item.prompt(inputs) + item.tokens[:step]
            taker.add(logits[step], before, token, next(slacks), None if drafted is None else drafted[step])
    return taker.draws()


def _slack(pass_: PassComparison, precision: Precision) -> Array:
    """At each step, the widest gap that rounding can overturn between two tokens at the edge of a filter."""
    thresholds, floor = Thresholds(), pass_.floor
    # Unlike a fork, an edge may lie far down the vocabulary, where the floor's error is that of all logits.
    measured = np.sqrt(np.maximum(floor.gap, 2 * floor.bands.mean(axis=1)), dtype=float)
    size = np.abs(np.nan_to_num(pass_.reference.top_logits[:, 0])).clip(*thresholds.logit_range[precision])
    usual = np.maximum(np.quantile(measured, thresholds.tie_quantile), EPSILON[precision] * size)
    return thresholds.ratio[precision] * np.maximum(measured, usual)
