"""Tests of sampled tokens against the reference's distribution, and the size of bias that each could have found.

Whatever came before it, a rightly drawn token has each trait as much as the reference expects. So the sum of the
deviations is a martingale of known variance, though the tokens of one generation are not independent.
"""

import numpy as np
import pandas as pd
from scipy import special

from parity_lib.common.arrays import Array
from parity_lib.techniques.sampling.evidence import Draws

TRAITS = {
    "surprise": "unlikely tokens",
    "first": "the likeliest token",
    "tail": "the last 10% of the probability",
    "far_tail": "the last 1% of the probability",
    "last": "the last token that the filters keep",
    "id": "high token ids",
    "stop": "stop tokens",
    "repeat": "tokens that are in the text already",
    "habit": "the tokens that it favoured earlier",
    "lookup": "what prompt lookup drafts",
    "drafter_share": "tokens that the drafter supplies in full",
    "drafter_ratio": "tokens that the drafter overrates",
    "drafter_likely": "the drafter's likeliest tokens",
    "id_again": "the part of the vocabulary that the last draw fell in",
    "surprise_again": "a token as surprising as the last",
}
SERIAL = {"id_again": "id", "surprise_again": "surprise"}
"""A random number that is used twice leaves each token's distribution right, and ties it to the one before."""
UNIFORM = "uniformity"
EVERYWHERE = "all tokens"
SHARE_OF_PARTS = 0.2
"""Of the false-alarm rate, what the tests of parts of the sample share."""
WEIGHTS = {"surprise": 6, "drafter_share": 4, "lookup": 3}
"""The tests of the commonest faults get this many times the false-alarm rate of another."""
COLUMNS = ["test", "part", "tokens", "excess", "spread", "rounding", "limit", "p_value", "level", "catchable"]


def bias_tests(draws: Draws, parts: dict[str, Array], error: Array, false_alarm: float, power: float) -> pd.DataFrame:
    """A row for each test. It finds a bias if `p_value < level`, which is to say that `abs(excess) > limit`.

    `error` is the root mean square error that rounding gives each token's log-probability. By Cauchy-Schwarz it moves
    a trait's mean by at most that times the trait's deviation, and the sum of those is allowed for.
    """
    counted = np.isfinite(draws.quantile)
    parts = {name: rows & counted for name, rows in parts.items() if (rows & counted).any()}
    traits = {name: values.astype(float) for name, values in draws.traits.items()}
    for name, source in SERIAL.items():
        if source in traits:
            last = np.append(0.0, traits[source][:-1, 0])
            traits[name] = traits[source] * np.column_stack([last, last**2])

    rows = []
    for part, chosen in ({EVERYWHERE: counted} | parts).items() if counted.any() else ():
        share = 1 - SHARE_OF_PARTS if part == EVERYWHERE else SHARE_OF_PARTS / len(parts)
        level, where = (
            false_alarm * share / (sum(WEIGHTS.get(name, 1) for name in traits) + 1),
            {"part": part, "tokens": int(chosen.sum())},
        )
        rows.append(where | _uniformity(draws.quantile[chosen], error[chosen], level))
        for name, values in traits.items():
            if values[chosen, 1].sum() > 0:
                found = _lean(values[chosen], error[chosen], level * WEIGHTS.get(name, 1), power)
                rows.append(where | {"test": name} | found)
    return pd.DataFrame(rows, columns=COLUMNS)


def _lean(values: Array, error: Array, level: float, power: float) -> dict[str, float]:
    excess, variance = values.sum(axis=0)
    rounding = float(np.sqrt(values[:, 1]) @ error)

    def chance(distance: float) -> float:
        """Of a sum this far out on either side. Steps of at most 1 have a tail no heavier than about Poisson's."""
        return min(2 * float(special.gammainc(variance + distance, variance)), 1.0)

    spread = np.sqrt(variance)
    limit = rounding + special.gdtrib(1, level / 2, variance) - variance
    return {
        "excess": excess,
        "spread": spread,
        "rounding": rounding,
        "limit": limit,
        "p_value": chance(max(abs(excess) - rounding, 0.0)),
        "level": level,
        "catchable": limit + special.ndtri(power) * spread,
    }


def _uniformity(quantiles: Array, error: Array, level: float) -> dict[str, float | str]:
    """Kolmogorov and Smirnov's distance, in tokens. The chance is the bound of Dvoretzky, Kiefer and Wolfowitz."""
    tokens, rounding = len(quantiles), float(error.sum()) / 2
    ahead = np.sort(quantiles.astype(float)).clip(0, 1) * tokens - np.arange(tokens)
    above, below = ahead.max(), 1 - ahead.min()
    excess = -below if below > above else above
    return {
        "test": UNIFORM,
        "excess": excess,
        "spread": np.sqrt(tokens) / 2,
        "rounding": rounding,
        "limit": rounding + np.sqrt(tokens * np.log(2 / level) / 2),
        "p_value": min(2 * np.exp(-2 * max(abs(excess) - rounding, 0.0) ** 2 / tokens), 1.0),
        "level": level,
    }
