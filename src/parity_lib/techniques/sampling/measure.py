"""While the reference's whole logits are at hand, reduce a sample to its draws."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassComparison
from parity_lib.core.generation import PENALTIES, Sampling, penalized
from parity_lib.core.thresholds import Thresholds
from parity_lib.runtime.measurement import Measurement
from parity_lib.techniques.sampling.drafter import drafter_logits
from parity_lib.techniques.sampling.evidence import ANY_PROMPT_COUNT, DRAWS, Draws, DrawTaker, sampling_of


def place_draws(measurement: Measurement, pass_: PassComparison) -> None:
    run, files = measurement.run, measurement.scratch_files
    if measurement.whose != "unknown":
        exact = track(measurement.exact[pass_.pass_id], f"sample in {run.precision}: placing its tokens")
        drafter = drafter_logits(files.folder(run.asked) if files and not pass_.spec.added else None, pass_.items)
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
    taker, slacks = DrawTaker(inputs.vocab_size, sampling_of(pass_, 0)), iter(_slack(pass_, precision))
    seeds = set()
    for index, (item, logits, drafted) in enumerate(zip(pass_.items, reference, drafter, strict=True)):
        sampling, prompt = sampling_of(pass_, index), item.prompt(inputs)
        # An engine may start each row of a call from the call's seed.
        taker.follow(
            replace(sampling, stop_ids=item.span(inputs).stop_ids), not item.sampling or sampling.seed not in seeds
        )
        seeds.add(sampling.seed)
        stretch = 1 if sampling.repetition_penalty == 1 else 2 * max(sampling.repetition_penalty, 1)
        for step, token in enumerate(item.targets):
            answer = item.tokens[:step]
            scores = penalized(logits[step], sampling, prompt, answer)
            if ANY_PROMPT_COUNT.of(pass_) and token >= 0 and sampling.active & PENALTIES.keys():
                scores = _kindest(logits[step], sampling, prompt, answer, token)
            taker.add(
                scores, prompt + answer, token, stretch * next(slacks), None if drafted is None else drafted[step]
            )
    return taker.draws()


def _kindest(logits: Array, sampling: Sampling, prompt: list[int], answer: list[int], token: int) -> Array:
    """The chosen token is penalized for the answer alone, and every other for the prompt too."""
    scores = penalized(logits, sampling, [], prompt + answer)
    scores[token] = penalized(logits, sampling, [], answer)[token]
    return scores


def _slack(pass_: PassComparison, precision: Precision) -> Array:
    """At each step, the widest gap that rounding can overturn between two tokens at the edge of a filter."""
    thresholds, floor = Thresholds(), pass_.floor
    # Unlike a fork, an edge may lie far down the vocabulary, where the floor's error is that of all logits.
    measured = np.sqrt(np.maximum(floor.gap, 2 * floor.bands.mean(axis=1)), dtype=float)
    size = np.abs(np.nan_to_num(pass_.reference.top_logits[:, 0])).clip(*thresholds.logit_range[precision])
    usual = np.maximum(np.quantile(measured, thresholds.tie_quantile), EPSILON[precision] * size)
    return thresholds.ratio[precision] * np.maximum(measured, usual)
