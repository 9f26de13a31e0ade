"""Set each sampled token beside the distribution that the reference would have drawn it from. No seed is needed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, ConfigDict

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.records import OfAPass
from parity_lib.core.generation import PENALTIES, Sampling, distribution, softmax
from parity_lib.core.passes import PassSpec
from parity_lib.core.slots import Slot
from parity_lib.techniques.sampling.lookup import followers

SURPRISE_RANGE = 6.0
"""In nats. A token's surprise is counted up to this far from the expected one, and divided by it."""
LOG_RATIO_RANGE = 4.0
SUMMING_ERROR = 1e-4
"""What a float32 sum over the vocabulary may be off by, at the edge of top-p."""
PRIOR_COUNT = 4.0
"""A token's earlier excess is taken against this many expected draws more, so that one draw of it means little."""


class Draws(BaseModel):
    """A row for each sampled token."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    quantile: np.ndarray
    """Its randomised cumulative probability, likeliest token first: uniform if the sampler is right. NaN for a token
    that rounding may put on either side of a filter's edge, which is in no test of bias."""
    beyond: np.ndarray
    """How far its logit lies below the last one that the filters may keep, in nats; 0 for a token that they may."""
    chance: np.ndarray
    """Its probability; 1 for a token at an edge."""
    rarity: np.ndarray
    """At most the chance of a token as unlikely as this one."""
    traits: dict[str, np.ndarray]
    """For each trait that a token can have, `[rows, 2]`: this token's less the expected, and its variance."""


class DrawTaker:
    """Takes the tokens of a sample in the order in which they were drawn."""

    def __init__(self, width: int, sampling: Sampling) -> None:
        self.rng = np.random.default_rng([sampling.seed, width])
        self.follow(sampling)
        self.seen, self.expected = np.zeros((2, width))
        self.rows: list[tuple[float, float, float, float]] = []
        self.traits: list[dict[str, tuple[float, float]]] = []

    def follow(self, sampling: Sampling, independent: bool = True) -> None:
        """For the tokens from here on. Those that are not `independent` draws are in no test of bias."""
        self.independent = independent and sampling.temperature > 0
        self.sampling = sampling if sampling.temperature else replace(sampling, temperature=1.0, top_k=1)

    def add(self, logits: Array, before: Sequence[int], token: int, slack: float, drafter: Array | None) -> None:
        """`slack` is the widest gap between two logits that rounding can overturn. A negative token is any stop."""
        scores = logits.astype(np.float64)
        if not np.isfinite(scores.max()):
            return self._set_aside(0.0, 1.0)
        if token < 0:
            token = self._some_stop(scores)
        order = np.argsort(-logits)
        ranked, rank = scores[order], int(np.flatnonzero(order == token)[0])
        surely, at_most = _kept(ranked, self.sampling, slack)
        if rank >= at_most:
            return self._set_aside(max(ranked[at_most - 1] - slack - ranked[rank], 1e-30), 1.0)
        weights = softmax(ranked[:at_most] / self.sampling.temperature)
        rarity = weights[rank:].sum() / weights[: max(surely, 1)].sum()
        rarity = min(rarity * np.exp(min(slack / self.sampling.temperature, 100.0)), 1.0)
        if rank >= surely or not (weights[rank] and self.independent):
            return self._set_aside(0.0, rarity)

        # Given that the token is one that every rounding keeps, its distribution does not depend on the edge.
        surely = min(surely, int(np.count_nonzero(weights)))
        ids, p = order[:surely], weights[:surely] / weights[:surely].sum()
        self.rows.append((p[:rank].sum() + self.rng.random() * p[rank], 0.0, p[rank], rarity))
        self.traits.append(
            {name: _deviation(values, p, rank) for name, values in self._traits(ids, p, before, drafter)}
        )
        self.seen[token] += 1
        self.expected[ids] += p
        return None

    def _set_aside(self, beyond: float, rarity: float) -> None:
        self.rows.append((np.nan, beyond, 1.0, rarity))
        self.traits.append({})

    def _some_stop(self, scores: Array) -> int:
        """A stop token that was left off is drawn again from among the stop tokens, which is as good."""
        stops = list(self.sampling.stop_ids) or [int(scores.argmin())]
        chances = distribution(scores, self.sampling)[stops]
        return int(
            self.rng.choice(stops, p=chances / chances.sum()) if chances.any() else stops[scores[stops].argmax()]
        )

    def _traits(
        self, ids: Array, p: Array, before: Sequence[int], drafter: Array | None
    ) -> Iterator[tuple[str, Array]]:
        """Each trait's value for each of these tokens, within 1 of its mean. None depends on the token to come."""
        width, log_p, above = len(self.seen), np.log(p), p.cumsum() - p

        def among(tokens: Sequence[int]) -> Array:
            return np.bincount(np.asarray(tokens, int), minlength=width)[ids] > 0

        yield "surprise", np.clip((p @ log_p - log_p) / SURPRISE_RANGE, -1, 1)
        yield "first", np.arange(len(p)) == 0
        for name, share in (("tail", 0.1), ("far_tail", 0.01)):
            yield name, np.clip((above + p - (1 - share)) / p, 0, 1)
        if self.sampling.active - PENALTIES.keys():
            yield "last", np.arange(len(p)) == len(p) - 1
        yield "id", np.bincount(ids, p, width).cumsum()[ids] - p / 2
        yield "stop", among(self.sampling.stop_ids)
        yield "repeat", among(before)
        yield "habit", np.clip((self.seen - self.expected)[ids] / (self.expected[ids] + PRIOR_COUNT), -0.5, 0.5)
        places = followers(before)
        yield "lookup", among([before[place] for place in places[:1] + places[-1:]])
        if drafter is not None:
            q = np.maximum(distribution(drafter, self.sampling)[ids], 1e-30)
            yield "drafter_share", np.minimum(q / p, 1)
            yield "drafter_ratio", np.clip((np.log(q) - log_p) / LOG_RATIO_RANGE, -0.5, 0.5)
            yield "drafter_likely", np.maximum(np.log(q / q.max()) / SURPRISE_RANGE, -1)

    def draws(self) -> Draws:
        quantile, beyond, chance, rarity = np.array(self.rows, np.float32).reshape(-1, 4).T
        names = dict.fromkeys(name for row in self.traits for name in row)
        traits = {name: np.array([row.get(name, (0, 0)) for row in self.traits], np.float32) for name in names}
        return Draws(quantile=quantile, beyond=beyond, chance=chance, rarity=rarity, traits=traits)


def sampling_of(pass_: OfAPass, item: int) -> Sampling:
    sampling = pass_.items[item].sampling or pass_.sampling
    assert sampling is not None
    return sampling


def in_words(sampling: Sampling) -> str:
    """In the order in which they apply."""
    steps = (step for step in (*PENALTIES, *sampling.steps) if step in ("temperature", *sampling.active))
    return ", then ".join(f"{step} {getattr(sampling, step):g}" for step in steps)


def _deviation(values: Array, p: Array, rank: int) -> tuple[float, float]:
    centred = values - p @ values
    return centred[rank], p @ centred**2


def _kept(ranked: Array, sampling: Sampling, slack: float) -> tuple[int, int]:
    """How many of the logits, largest first, the filters keep under every rounding, and how many under some."""
    surely = at_most = narrowest = len(ranked)
    scale = 1.0

    def above(value: float) -> int:
        return int(np.searchsorted(-ranked, -value, side="right"))

    def nucleus(among: int, odds: float, error: float) -> int:
        """Logits that are off by the slack change the odds of any set of tokens by at most exp(slack)."""
        top_p = sampling.top_p * odds / (sampling.top_p * odds + 1 - sampling.top_p) + error
        return min(int(np.searchsorted(softmax(scale * ranked[:among]).cumsum(), top_p)) + 1, among)

    for step in sampling.steps:
        if step == "temperature":
            scale = 1 / sampling.temperature
            continue
        if step == "top_k" and 0 < sampling.top_k < len(ranked):
            fewest = most = sampling.top_k
        elif step == "top_p" and sampling.top_p < 1:
            odds = np.exp(min(scale * slack, 100.0))
            fewest, most = nucleus(narrowest, 1 / odds, -SUMMING_ERROR), nucleus(at_most, odds, SUMMING_ERROR)
        elif step == "min_p" and sampling.min_p:
            edge = ranked[0] + np.log(sampling.min_p) / scale
            narrowest, surely = min(narrowest, max(above(edge + slack), 1)), min(surely, above(edge + slack))
            at_most = min(at_most, above(edge - slack))
            continue
        else:
            continue
        narrowest = min(narrowest, fewest)
        surely = min(surely, above(ranked[fewest] + slack) if fewest < len(ranked) else fewest)
        at_most = min(at_most, above(ranked[most - 1] - slack))
    return surely, at_most


DRAWS = Slot[Draws | None]("draws", Draws | None)
SAMPLED = PassSpec(id="sampled", name="sampling", kind="sampled", role="probe", locates=False)
SETTINGS = SAMPLED.model_copy(update={"id": "settings", "name": "sampling settings", "added": True})
"""A small sample under each of several settings, which shows gross faults."""
ANY_PROMPT_COUNT = Slot[bool]("any_prompt_count", bool, bool)
"""Set on a pass whose engine has its own rule for how much of the prompt a penalty counts."""
