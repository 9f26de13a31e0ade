"""Sampled output, judged without a shared seed. benchmarks/samplers.py measures the error rates."""

from dataclasses import replace

import numpy as np
import plants
import pytest
import speculators
from conftest import failing, noted, reason, verdicts
from speculators import candidate

from parity_lib import Sampling
from parity_lib.core.generation import distribution, draw
from parity_lib.techniques.sampling.bias import EVERYWHERE, bias_tests
from parity_lib.techniques.sampling.evidence import DrawTaker
from parity_lib.techniques.sampling.lookup import followers

SAMPLING = "sampling (float32)"
WIDTH, STOP = 60, 1
ASKED = Sampling(temperature=1.0, stop_ids=(STOP,))


@pytest.fixture(scope="module")
def sampled(check):
    defaults = {"dtype": "float32", "temperature": 1.0, "max_tokens": 2, "long_tokens": 20}
    return lambda engine, **more: check(engine, **defaults | more)


@pytest.mark.parametrize(
    ("fault", "parameters", "words"),
    [
        (speculators.Colder, {"samples": 2000}, "away from unlikely tokens"),
        (speculators.OtherOrder, {"samples": 200, "temperature": 0.7, "top_p": 0.9}, "could not have been drawn"),
        (speculators.FixedSeed, {"samples": 320}, "ignores seed or temperature"),
    ],
    ids=["colder", "order", "seed"],
)
def test_a_sampler_that_misreads_its_settings(sampled, fault, parameters, words):
    result = sampled(candidate(fault), **parameters)
    assert failing(result) == {SAMPLING}
    assert words in result.sentence


@pytest.mark.parametrize(
    ("fault", "test"), [(speculators.ResampleFromTarget, "drafter_share"), (speculators.RatioFromRawLogits, "surprise")]
)
def test_a_fault_in_the_verification_of_sampled_drafts(sampled, drafter, fault, test):
    result = sampled(candidate(fault, drafter), draft=drafter, samples=800)
    assert failing(result) == {SAMPLING}
    assert test in set(result.bias().query("p_value < level")["test"])


def test_an_order_that_is_declared_and_rows_that_share_a_seed_are_honest(sampled):
    def declared(model, dtype):
        engine = candidate(speculators.SeedsEachRow)(model, dtype)
        engine.order = ("top_p", "top_k", "temperature")
        return engine

    result = sampled(declared, temperature=0.4, top_p=0.8, samples=400)
    assert verdicts(result)[SAMPLING] == "equivalent"
    assert "top_p 0.8, then temperature 0.4" in reason(result, SAMPLING)
    assert not any(item.row for item in result.evidence.comparisons[0].find("sampled").items)
    assert noted(result, "The drafter's distribution is not known")


def test_a_checkpoint_s_own_sampling_settings_are_overridden(sampled):
    def opinionated(model, dtype):
        llama = plants.eager_attention(model, dtype)
        llama.generation_config.update(do_sample=True, top_k=3, min_p=0.3, temperature=0.2, typical_p=0.5)
        return llama

    result = sampled(opinionated, samples=400)
    assert result.passed, result
    assert "would have caught a temperature off by" in reason(result, SAMPLING)
    assert "later rows of a batch" in set(result.bias()["part"])
    assert noted(result, "filters and their order were not checked")


def test_an_engine_that_cannot_sample_does_not_pass(sampled):
    class Greedy(plants.Chunked):
        def generate(self, prompts, sampling):
            assert sampling.temperature == 0, "greedy only"
            return super().generate(prompts, sampling)

    result = sampled(lambda model, dtype: Greedy(plants.stock(model, dtype)))
    assert (result.verdict, verdicts(result)["sampling"]) == ("inconclusive", "inconclusive")
    assert "Sampling (float32): this pass crashed" in result.sentence


def simulate(choose, sampling=ASKED, tokens=1200, slack=1e-4, error=0.0):
    """Draw from random logits with `choose(logits, before, rng)`. Return the draws, and the tests that they fail."""
    rng, taker, before = np.random.default_rng(0), DrawTaker(WIDTH, sampling), []
    for step in range(tokens):
        before = before if step % 30 else [0, 2]
        logits = 2 * rng.normal(size=WIDTH).astype(np.float32)
        token = choose(logits, before, rng)
        taker.add(logits, before, token, slack, None)
        before = [*before, max(token, 0)]
    first = {"first": np.arange(tokens) % 30 == 0}
    tests = bias_tests(draws := taker.draws(), first, np.full(tokens, error), 0.003, 0.9).query("p_value < level")
    return draws, {
        test if part == EVERYWHERE else part for test, part in zip(tests["test"], tests["part"], strict=True)
    }


def following(sampling=ASKED, bonus=lambda before: 0):
    return lambda logits, before, rng: draw(distribution(logits + bonus(before), sampling), rng)


def marked(tokens):
    return np.isin(np.arange(WIDTH), list(tokens))


def one_number_a_generation(logits, before, rng):
    start = np.random.default_rng(before[2]) if len(before) > 2 else rng
    return draw(distribution(logits, ASKED), start)


@pytest.mark.parametrize(
    ("choose", "test"),
    [
        (following(replace(ASKED, temperature=1.3)), "uniformity"),
        (following(replace(ASKED, top_p=0.93)), "tail"),
        (following(bonus=lambda before: -marked(before).astype(float)), "repeat"),
        (following(bonus=lambda before: 2.0 * marked([STOP])), "stop"),
        (following(bonus=lambda before: 2.0 * marked([17, 43])), "habit"),
        (following(bonus=lambda before: -9.0 * marked(range(50, WIDTH))), "id"),
        (following(bonus=lambda before: 2.5 * marked(before[place] for place in followers(before))), "lookup"),
        (one_number_a_generation, "id_again"),
        (lambda logits, before, rng: following()(logits * (100 if len(before) == 2 else 1), before, rng), "first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_trait_catches_its_bias(choose, test):
    assert test in simulate(choose)[1]


def test_a_stop_token_that_is_left_off_is_no_bias():
    def choose(logits, before, rng):
        token = following()(logits, before, rng)
        return -1 if token == STOP else token

    assert not simulate(choose)[1]


@pytest.mark.parametrize(("top_k", "strays", "tests"), [(4, False, {"last"}), (5, False, set()), (6, True, set())])
def test_top_k_that_is_off_by_one(top_k, strays, tests):
    draws, failed = simulate(following(replace(ASKED, top_k=top_k)), replace(ASKED, top_k=5))
    assert (draws.beyond.any(), failed & {"last"}) == (strays, tests)


def test_rounding_at_the_edge_of_the_filters_is_allowed_for():
    asked = replace(ASKED, temperature=0.7, top_k=8, top_p=0.8)

    def rounded(logits, before, rng):
        return draw(distribution(np.round(logits * 8) / 8, asked), rng)

    draws, failed = simulate(rounded, asked, slack=1 / 8, error=0.04)
    assert not failed and not draws.beyond.any() and np.isnan(draws.quantile).any()
    assert simulate(rounded, asked)[0].beyond.any()


def test_one_token_can_be_too_unlikely():
    taker = DrawTaker(3, ASKED)
    for token in (1, 2):
        taker.add(np.array([0.0, -1.0, -30.0], np.float32), [0], token, 1e-4, None)
    assert taker.draws().rarity.tolist() == pytest.approx([0.269, 6.8e-14], rel=0.01, abs=0)
