"""Reuse is counted from the tokens that go into the model, not from what the candidate says."""

import gc
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import numpy as np
import plants
import pytest
import torch
from conftest import noted, reason, verdicts
from hypothesis import given
from hypothesis import strategies as st

from parity_lib import Sampling
from parity_lib.common.arrays import to_float32
from parity_lib.core.generation import shared_length
from parity_lib.techniques.prefix_cache import on_mlx as mlx_store
from parity_lib.techniques.prefix_cache import on_torch as torch_store
from parity_lib.techniques.prefix_cache import views as shown
from parity_lib.techniques.prefix_cache.client import longest_shared
from parity_lib.techniques.prefix_cache.fed_tokens import Claim, FedTokens, count_reused

HITS = "cache hits (float32)"
STORES = {
    "torch": (torch_store.Store, lambda model: plants.stock(model, "float32")),
    "mlx": (mlx_store.Store, lambda model: mlx_lm.load(model)[0]),
}
PROMPT, ANSWER = list(range(10, 50)), [7, 8, 9]


@pytest.fixture(scope="module")
def serve(check):
    """Three cases are enough for the check of hits, and too few for a pass."""
    brief = {"max_tokens": 3, "splits": [], "temperatures": [0], "only": ["proverb", "sql", "tide-63"]}
    return lambda load: check(load, caching=True, dtype="float32", **brief)


def recomputing(kind):
    class Recomputes(kind):
        """Counts what it could have reused."""

        def generate(self, prompts, sampling):
            return [self.from_nothing(prompt, sampling) for prompt in prompts]

        def from_nothing(self, prompt, sampling):
            (counted,) = kind.generate(self, [prompt], sampling)
            (cold,) = kind(self.model).generate([prompt], sampling)
            return replace(cold, cached_tokens=counted.cached_tokens)

    return Recomputes


@pytest.mark.parametrize("framework", STORES)
def test_a_cache_that_counts_and_recomputes_does_not_pass(serve, framework):
    kind, load = STORES[framework]
    result = serve(lambda model: recomputing(kind)(load(model)))
    assert verdicts(result)[HITS] == "inconclusive" and "its model's own calls show 0 reused" in reason(result, HITS)
    assert shown.requests(result).frame["cached"].sum() == 0


@pytest.mark.parametrize("framework", STORES)
def test_an_honest_cache_is_seen_to_reuse_all_that_it_claims(serve, framework):
    result = serve(STORES[framework][1])
    requests = result.evidence.comparisons[0].reuse.requests
    assert verdicts(result)[HITS] == "equivalent" and all(request.reused == request.cached for request in requests)
    assert reason(result, HITS).startswith("counted from the model's forward calls") and not noted(result, "own claim")


def test_a_model_out_of_sight_leaves_the_count_a_claim(serve):
    class Remote:
        def __init__(self, model):
            self.workers = [torch_store.Store(plants.stock(model, "float32"))]
            self.idle = plants.stock(model, "float32")

        def generate(self, prompts, sampling):
            return self.workers[0].generate(prompts, sampling)

    result = serve(lambda model: Remote(model))
    assert verdicts(result)[HITS] == "equivalent" and reason(result, HITS).startswith("by the candidate's own claim")
    assert noted(result, "own claim") and "cached, as claimed" in shown.requests(result).frame


def warm_request(store, model):
    """The second of two requests, its logits, and the tokens that it is seen to reuse."""
    fed, sampling = FedTokens(model), Sampling(max_tokens=3)
    store.generate([PROMPT], sampling)
    with fed.recording():
        (answer,) = store.generate([[*PROMPT[:30], 5, 6]], sampling)
    (reused,) = count_reused(fed.streams(), [Claim([*PROMPT[:30], 5, 6], answer.tokens, answer.cached_tokens)])
    return answer.logits, reused


@pytest.mark.parametrize("framework", STORES)
def test_watching_changes_no_bit_and_leaves_nothing_behind(llama, framework):
    kind, load = STORES[framework]
    model = load(llama)

    def marks():
        return [(type(module), len(getattr(module, "_forward_pre_hooks", ()))) for module in model.modules()]

    before = marks()
    (plain, unseen), (watched, reused) = warm_request(kind(model), None), warm_request(kind(model), model)
    gc.collect()
    assert (unseen, reused) == (None, 30) and np.array_equal(to_float32(plain), to_float32(watched))
    assert marks() == before


def test_a_compiled_torch_model_stays_one_graph_and_is_counted(llama):
    model = torch.compile(plants.stock(llama, "float32"), backend="eager", fullgraph=True)
    fed = FedTokens(model)
    with fed.recording(), torch.no_grad():
        model(torch.tensor([PROMPT]), use_cache=False)
    assert count_reused(fed.streams(), [Claim(PROMPT, [7], 39)]) == [0]


def test_a_compiled_mlx_model_is_out_of_sight(llama):
    model = mlx_lm.load(llama)[0].model
    fed = FedTokens(model)
    with fed.recording():
        mx.eval(mx.compile(lambda ids: model.embed_tokens(ids))(mx.array([PROMPT])))
    assert count_reused(fed.streams(), [Claim(PROMPT, [7], 0)]) == [None]


@pytest.mark.parametrize(
    ("stream", "reused"),
    [
        ([49, 7, 8], 39),
        ([49, 7, 8, 9], 39),
        ([0] * 31 + [49, 7, 8], 39),
        ([49] + [0] * 31 + [7, 8], 39),
        ([49, 47, 48, 49, 7, 3, 3, 8, 3, 3], 39),
        ([*PROMPT, 7, 8], 0),
        ([*PROMPT[16:], 7, 8], 16),
        ([*PROMPT[:-1], 0, 0, 0, 49, 7, 8], 0),
        ([*PROMPT, *PROMPT, 7, *PROMPT, 7, 8], 0),
        ([], None),
        ([7, 8], None),
    ],
    ids=[
        *("plain", "a step ahead", "left padding", "right padding", "rejected drafts"),
        *("all again", "from a block on", "in padded chunks", "no cache at all", "unseen", "prefill unseen"),
    ],
)
def test_what_a_stream_shows_of_a_claim_to_all_but_one_token(stream, reused):
    assert count_reused([stream], [Claim(PROMPT, ANSWER, 39)]) == [reused]


def test_a_model_that_repeats_one_token_is_not_taken_to_recompute_it():
    assert count_reused([[4] * 9], [Claim([4] * 20, [4] * 8, 19)]) == [19]


def test_each_prompt_of_a_batch_has_its_own_count():
    other = list(range(60, 90))
    claims = [Claim(PROMPT, ANSWER, 39), Claim(other, ANSWER, 29)]
    assert count_reused([[49, 7, 8, *other, 7, 8]], claims) == [39, 0]


TEXTS = st.lists(st.integers(0, 2), max_size=5)


@given(TEXTS, st.lists(TEXTS))
def test_the_longest_shared_start_is_found_among_all_earlier_texts(prompt, texts):
    assert longest_shared(prompt, sorted(texts)) == max((shared_length(prompt, text) for text in texts), default=0)
