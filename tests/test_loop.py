"""Parity's own speculative loop and the drivers of the libraries', against plain decoding of one row."""

from dataclasses import replace
from functools import partial

import numpy as np
import plants
import pytest
import speculators
import tiny
import torch
from scipy import stats

from parity_lib import Sampling
from parity_lib.common.arrays import to_float32
from parity_lib.core.generation import distribution, draw
from parity_lib.runtime.checkpoint import TORCH, find_checkpoint
from parity_lib.runtime.runner import Load
from parity_lib.techniques.speculative import on_mlx as mlx_speculation
from parity_lib.techniques.speculative import on_torch as torch_speculation
from parity_lib.techniques.speculative.drafters import Draft, Lookup, SmallModel
from parity_lib.techniques.speculative.loop import Loop
from parity_lib.techniques.speculative.rows import Recomputed

GREEDY = Sampling(max_tokens=20, stop_ids=(1,), depth=3)
WIDTH = tiny.VOCABULARY


def load(engine, folder, vocabulary=None):
    return engine.load_drafter(Load(TORCH, find_checkpoint(folder), "float32"), vocabulary)


@pytest.fixture(scope="module")
def prompts(sensitive):
    words = tiny.tokenizer()
    texts = [words.encode(text)[:length] for text, length in zip(tiny.texts(), (1, 5, 20, 9), strict=False)]
    return [*texts, *prompts_for_lookup(plants.stock(sensitive, "float32"))]


@torch.no_grad()
def prompts_for_lookup(model):
    """Two of the form a b a, after which lookup drafts b. The model answers b to the first, and not to the second."""
    drafts = torch.arange(4, WIDTH)
    for ends in map(partial(torch.full_like, drafts), range(4, WIDTH)):
        rows = torch.stack([ends, drafts, ends], dim=1)[ends != drafts]
        right = model(rows, logits_to_keep=1).logits[:, -1].argmax(-1) == rows[:, 1]
        if right.any():
            return rows[right][0].tolist(), rows[~right][0].tolist()
    raise AssertionError("the model never repeats a token")


@pytest.fixture(scope="module", params=[torch_speculation, mlx_speculation], ids=["torch", "mlx"])
def pair(request, sensitive, partly_right, prompts):
    """An engine, the target and the drafter on it, and the target's plain decoding."""
    engine, target = request.param, load(request.param, sensitive)
    return engine, target, load(engine, partly_right), [engine.plain(target.driven, ids, GREEDY) for ids in prompts]


def assert_lossless(generations, plain):
    assert [list(each.tokens) for each in generations] == [each.tokens for each in plain]
    for ours, theirs in zip(generations, plain, strict=True):
        np.testing.assert_allclose(to_float32(ours.logits), to_float32(theirs.logits), atol=1e-4)
    cycles = [cycle for each in generations for cycle in each.cycles]
    assert any(accepted for _, accepted in cycles) and any(accepted < drafted for drafted, accepted in cycles)


@pytest.mark.parametrize("drafts", ["lookup", "model"])
def test_rows_that_accept_different_numbers_share_a_batch(pair, prompts, drafts):
    engine, target, small, plain = pair
    rows = partial(engine.CachedRows, small.driven) if drafts == "model" else None
    loop = speculators.build(Loop, partial(engine.CachedRows, target.driven), rows, WIDTH)
    assert_lossless(loop.generate(prompts, GREEDY), plain)


def test_the_library_s_cycles_are_those_of_the_loop(pair, prompts):
    engine, target, small, plain = pair
    native = [engine.speculate(target.driven, "model", small.driven, ids, GREEDY) for ids in prompts]
    assert_lossless(native, plain)
    makers = (partial(engine.CachedRows, each.driven) for each in (target, small))
    for ours, theirs in zip(speculators.build(Loop, *makers, WIDTH).generate(prompts, GREEDY), native, strict=True):
        # They differ in how deep they draft when few tokens are left.
        assert ours.cycles[:-4] == theirs.cycles[: len(ours.cycles) - 4]


def test_a_drafter_that_is_the_target_is_never_rejected(pair, prompts):
    engine, target, _, _ = pair
    rows = partial(engine.CachedRows, target.driven)
    generations = speculators.build(Loop, rows, rows, WIDTH).generate(prompts, replace(GREEDY, stop_ids=()))
    assert {cycle for each in generations for cycle in each.cycles} == {(3, 3)}


def test_an_adaptive_depth_and_a_reduced_vocabulary_on_bare_logits(sensitive, prompts):
    """The drafter is the target cut to 200 tokens, so it is right just where the target's token is one of them."""
    target, small, drafted = load(torch_speculation, sensitive), load(torch_speculation, sensitive, 200), []

    class Watched(SmallModel):
        def choose(self, q, rng):
            drafted.append(super().choose(q, rng))
            return drafted[-1]

    def start(starts):
        return Watched(torch_speculation.CachedRows(small.driven, starts), starts, WIDTH, 200)

    generations = Loop(partial(Recomputed, target.logits), start, adaptive=True).generate(prompts, GREEDY)
    assert_lossless(generations, [torch_speculation.plain(target.driven, ids, GREEDY) for ids in prompts])
    assert small.logits([5]).shape[-1] == 200
    assert max(drafted) < 200 <= max(token for each in generations for token in each.tokens)
    for each in generations:
        (first, accepted), (second, _) = each.cycles[:2]
        assert (first, second) == (3, 3 if accepted == 3 else 2)


def test_lookup_follows_the_longest_match_and_stays_in_its_vocabulary():
    row = [7, 8, 3, 30, 4, 9, 8, 5, 7, 8]
    assert [each.tokens for each in Lookup(40).propose([row, [1, 2]], [3, 3], GREEDY, None)] == [[3, 30, 4], []]
    assert Lookup(40, vocabulary=10).propose([row], [3], GREEDY, None)[0].tokens == [3]


@pytest.mark.parametrize(("kind", "exact"), [(Loop, True), (speculators.ResampleFromTarget, False)])
def test_a_verified_token_has_the_target_s_distribution(kind, exact):
    rng, sampling = np.random.default_rng(0), Sampling(temperature=1.0)
    p, q = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.1, 0.2, 0.3, 0.4])
    blocks = [kind(None, None).verify(Draft([draw(q, rng)], [q]), np.log([p, p]), sampling, rng) for _ in range(2000)]
    assert (stats.chisquare(np.bincount([block[0] for block in blocks]), 2000 * p).pvalue > 1e-3) == exact


def test_the_filters_are_those_of_the_libraries_in_their_own_order(llama):
    import mlx.core as mx
    from mlx_lm.sample_utils import apply_top_k, apply_top_p

    logits, asked = 2 * np.random.default_rng(0).normal(size=WIDTH), Sampling(1, 0.7, 60, 0.8)
    model = plants.stock(llama, "float32")
    model.lm_head.register_forward_hook(lambda _, __, output: torch.tensor(logits).float().expand_as(output))
    options = {"do_sample": True, "temperature": 0.7, "top_k": 60, "top_p": 0.8, "max_new_tokens": 1}
    scores = model.generate(torch.tensor([[5]]), output_scores=True, return_dict_in_generate=True, **options).scores
    np.testing.assert_allclose(distribution(logits, asked), scores[0][0].softmax(-1), atol=1e-6)
    in_mlx = mx.softmax(apply_top_k(apply_top_p(mx.array(logits), 0.8), 60) / 0.7)
    np.testing.assert_allclose(
        distribution(logits, replace(asked, order=load(mlx_speculation, llama).order)), in_mlx, atol=1e-6
    )
