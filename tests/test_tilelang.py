"""The tilelang engine in whole models: its verdicts, its batch invariance, and what it says about itself."""

import copy
import functools
import json
from itertools import pairwise
from types import SimpleNamespace

import kernel_plants
import plants
import pytest
import tiny
import torch
import transformers
from conftest import failing, noted, reason, verdicts
from hypothesis import given, settings
from hypothesis import strategies as st
from test_notebooks import run
from transformers.models.llama import modeling_llama

import parity_lib as parity
from parity_lib.engines.tilelang import launches
from parity_lib.engines.tilelang.kernels import target
from parity_lib.techniques.kernels import other_ways as invariance

# No size is a multiple of a vector or a tile.
AWKWARD = {
    "hidden_size": 61, "intermediate_size": 131, "num_hidden_layers": 2, "num_attention_heads": 6, "head_dim": 10,
    "sliding_window": 19,
}  # fmt: skip
TOKENS = st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=1, max_size=70)
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    tiny.seed()
    words, model = (
        tiny.tokenizer(),
        transformers.MistralForCausalLM(transformers.MistralConfig(**tiny.DECODER | AWKWARD)),
    )
    return tiny.save(tiny.train(model, words), words, tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return tiny.masked(tmp_path_factory.mktemp("masked"))


def with_invariance(model, candidate, **more):
    parameters = {"model": model, "candidate": candidate, "workload": "quick", "dtype": "float32"} | more
    evidence = parity.check(**parameters).evidence
    evidence.invariance = parity.try_invariance(evidence, parity.Settings(**parameters))
    return parity.judge(evidence)


def same_bits(first, second):
    return torch.equal(first.float().view(torch.int32), second.float().view(torch.int32))


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def decoder(awkward, request):
    return kernel_plants.honest(awkward, request.param).requires_grad_(False)


class TestARowKeepsItsBits:
    @seeded
    @given(rows=st.lists(TOKENS, min_size=2, max_size=4), random=st.randoms())
    def test_in_a_batch_with_padding_on_both_sides(self, decoder, rows, random):
        width = max(map(len, rows)) + random.randrange(20)
        tokens, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
        for index, ids in enumerate(rows):
            start = random.randrange(width - len(ids) + 1)
            tokens[index, start : start + len(ids)], mask[index, start : start + len(ids)] = torch.tensor(ids), 1
        logits = decoder(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        for index, ids in enumerate(rows):
            assert same_bits(logits[index, mask[index] == 1], decoder(torch.tensor([ids])).logits[0])

    @seeded
    @given(ids=TOKENS, cuts=st.sets(st.integers(1, 69)))
    def test_in_any_chunks_down_to_single_tokens(self, decoder, ids, cuts):
        tokens, cache = torch.tensor([ids]), transformers.DynamicCache(config=decoder.config)
        edges = [0, *sorted(cut for cut in cuts if cut < len(ids)), len(ids)]
        parts = [decoder(tokens[:, start:end], cache=cache).logits for start, end in pairwise(edges)]
        assert same_bits(torch.cat(parts, dim=1), decoder(tokens).logits)

    def test_on_any_number_of_threads(self, decoder):
        tokens, before, found = torch.arange(300)[None], torch.get_num_threads(), []
        for threads in (1, 3, before):
            torch.set_num_threads(threads)
            found.append(decoder(tokens).logits)
        assert same_bits(found[0], found[1])

    def test_whatever_comes_after_it(self, decoder):
        states = decoder.model.embed_tokens(torch.arange(40)[None])
        expected = decoder(inputs_embeds=states).logits
        states[0, 30, 7] = torch.nan
        found = decoder(inputs_embeds=states).logits
        assert same_bits(found[:, :30], expected[:, :30])
        assert found[:, 30:].isnan().all()


def test_a_decoder_is_equivalent_and_says_what_ran(check, awkward):
    result = check("tilelang", model=awkward)
    assert result.verdict == "equivalent", result
    for comparison in result.evidence.comparisons:
        calls, cases = comparison.kernels.calls["forward"], len(result.evidence.inputs.cases)
        a_case = {"linear": 15, "rms_norm": 5, "rope": 4, "attention": 2, "gated_silu": 2, "pack_mask": 1}
        assert calls == {name: cases * number for name, number in a_case.items()}
        assert set(comparison.kernels.left_in_torch) == {"model.embed_tokens", "model.rotary_emb", "model.layers.*"}


def test_modernbert_is_equivalent_and_invariant(masked):
    result = with_invariance(masked, kernel_plants.honest)
    assert result.verdict == "equivalent", result
    assert "are bit-identical" in reason(result, "batch invariance")
    assert set(result.evidence.comparisons[0].kernels.calls["forward"]) >= {"layer_norm", "gated_gelu", "gelu", "rope"}


@pytest.mark.parametrize(
    ("plant", "model"),
    [
        ("unmasked_last_tile", "awkward"),
        ("dropped_gemm_tail", "awkward"),
        ("window_off_by_one", "awkward"),
        ("window_off_by_one", "masked"),
    ],
)
def test_a_fault_in_a_kernel_is_different(check, request, plant, model):
    result = check(getattr(kernel_plants, plant), model=request.getfixturevalue(model), dtype="float32")
    assert "forward pass (float32)" in failing(result)


@pytest.mark.parametrize("plant", ["lost_residual", "keys_as_values"])
def test_a_fault_in_a_kernel_that_only_decoding_runs_breaks_invariance(llama, plant):
    model = getattr(kernel_plants, plant)(llama, "float32")
    with torch.no_grad():
        ids = list(range(20))
        alone, ways = invariance._forward(model, [ids])[0], dict(invariance._ways(model, [ids], "causal"))
    changed = [way for way, (found,) in ways.items() if not same_bits(found, alone)]
    assert changed == ["in that batch, the last 12 tokens one by one", "alone, in chunks of 1 to 65 tokens"]


class TestNoSilentFallback:
    def test_a_path_on_which_no_kernel_ran(self, eager):
        kernel = parity.Kernel("twice", lambda x: x + x, lambda x: 2 * x, torch.randn, [(3,)])
        trials = parity.try_kernels([kernel], parity.Settings())
        result = parity.judge(eager.evidence.model_copy(update={"trials": trials}))
        assert result.verdict == "inconclusive"
        assert "no kernel ran" in result.sentence

    def test_a_path_that_decodes_in_torch(self, check, awkward):
        def candidate(model, dtype):
            fast = kernel_plants.honest(model, dtype)
            fast.generate = plants.stock(model, dtype).generate
            return fast

        result = check(candidate, model=awkward, dtype="float32")
        assert result.verdict == "inconclusive"
        assert "no kernel ran in decoding alone or decoding in a batch" in result.sentence

    def test_a_module_with_other_code_stays_in_torch_and_is_named(self):
        """Gemma's norm adds 1 to its weights, and Cohere's RoPE pairs neighbours."""
        for family, module in (("Gemma", "model.norm"), ("Cohere", "model.layers.*.self_attn")):
            config = getattr(transformers, f"{family}Config")(**tiny.DECODER | AWKWARD | {"hidden_size": 60})
            stock = transformers.AutoModelForCausalLM.from_config(config).eval()
            fast, tokens = parity.accelerate(copy.deepcopy(stock)), torch.arange(5)[None]
            torch.testing.assert_close(fast(tokens).logits, stock(tokens).logits)
            assert module in launches.left_in_torch(lambda fast=fast, tokens=tokens: fast(tokens))

    def test_attention_that_the_kernel_cannot_do_is_refused(self):
        model = transformers.Gemma2ForCausalLM(
            transformers.Gemma2Config(**tiny.DECODER | AWKWARD | {"hidden_size": 60})
        )
        with pytest.raises(parity.ParityError, match="soft-capped"):
            parity.accelerate(model.eval())(torch.arange(5)[None])


class TestAUsersOwnCodeStillRuns:
    """Each stand-in gives NaN, which a kernel in its place would hide."""

    def model(self):
        config = transformers.LlamaConfig(**tiny.DECODER | AWKWARD | {"hidden_size": 60})
        return transformers.LlamaForCausalLM(config).eval()

    @pytest.mark.parametrize("disguise", [lambda _: lambda patch: patch, functools.wraps], ids=["plain", "wraps"])
    @pytest.mark.parametrize(
        ("owner", "name"),
        [
            (modeling_llama, "apply_rotary_pos_emb"),
            (modeling_llama, "rotate_half"),
            (modeling_llama.LlamaRMSNorm, "forward"),
            (modeling_llama.LlamaMLP, "forward"),
            (transformers.activations.SiLUActivation, "forward"),
            (torch.nn.Linear, "forward"),
        ],
    )
    def test_patched_into_a_library(self, monkeypatch, owner, name, disguise):
        original = getattr(owner, name)

        def patch(*arguments):
            result = original(*arguments)
            return (result[0] * torch.nan, result[1]) if isinstance(result, tuple) else result * torch.nan

        monkeypatch.setattr(owner, name, disguise(original)(patch))
        assert parity.accelerate(self.model())(torch.arange(5)[None]).logits.isnan().all()

    @pytest.mark.parametrize(
        "change",
        [
            lambda mlp: setattr(mlp.act_fn, "forward", lambda x: x * torch.nan),
            lambda mlp: setattr(mlp, "act_fn", torch.nn.Threshold(1e9, torch.nan)),
            lambda mlp: mlp.act_fn.register_forward_hook(lambda _module, _inputs, output: output * torch.nan),
        ],
        ids=["forward", "module", "hook"],
    )
    def test_as_the_activation_of_a_fused_mlp(self, change):
        model = parity.accelerate(self.model())
        change(model.model.layers[0].mlp)
        assert model(torch.arange(5)[None]).logits.isnan().all()


def test_a_weight_that_changes_is_packed_again(awkward):
    model, tokens = kernel_plants.honest(awkward, "float32").requires_grad_(False), torch.arange(5)[None]
    model(tokens)
    model.lm_head.weight.zero_()
    assert not model(tokens).logits.any()


def test_it_runs_in_inference_mode(awkward):
    tokens = torch.arange(5)[None]
    with torch.inference_mode():
        found = kernel_plants.honest(awkward, "float32")(tokens).logits
    assert same_bits(found, kernel_plants.honest(awkward, "float32")(tokens).logits)


@pytest.fixture(scope="module")
def stock_ways(awkward):
    return with_invariance(awkward, plants.stock)


class TestTheInvarianceCheck:
    def test_torch_does_not_promise_equal_bits(self, stock_ways):
        assert verdicts(stock_ways)["batch invariance"] == "equivalent"
        assert "not batch-invariant" in reason(stock_ways, "batch invariance")

    def test_the_tilelang_engine_does(self, stock_ways):
        evidence = stock_ways.evidence
        named = evidence.model_copy(update={"candidate": evidence.candidate.model_copy(update={"engine": "tilelang"})})
        assert failing(parity.judge(named)) == {"batch invariance"}

    def test_an_encoder_that_attends_to_padding_is_different(self, masked):
        def candidate(model, dtype):
            fast = kernel_plants.honest(model, dtype)
            fast.register_forward_pre_hook(
                lambda _, args, given: (args, {"input_ids": given["input_ids"]}), with_kwargs=True
            )
            return fast

        assert failing(with_invariance(masked, candidate)) == {"batch invariance"}

    @pytest.mark.parametrize(("rows", "value"), [(slice(1), 1.0), (slice(1), torch.nan), (slice(None), torch.nan)])
    def test_one_wrong_row_is_enough(self, stock_ways, rows, value):
        found = (alone := torch.zeros(20, 64)).clone()
        found[rows, : 64 if value != 1 else 8] = value
        ways = [invariance._compare("float32", "in a batch", [alone], [found])]
        assert failing(parity.judge(stock_ways.evidence.model_copy(update={"invariance": ways}))) == {
            "batch invariance"
        }

    @pytest.mark.parametrize(("error", "verdict"), [(1e-3, "equivalent"), (10, "different")])
    def test_a_path_in_16_bits_is_held_to_its_own_floor(self, eager, error, verdict):
        alone = torch.zeros(20, 64)
        ways = [invariance._compare("bfloat16", "in a batch", [alone], [alone + error * torch.linspace(-1, 1, 64)])]
        assert parity.judge(eager.evidence.model_copy(update={"invariance": ways})).verdict == verdict

    def test_what_it_cannot_drive_is_noted(self, awkward):
        def candidate(model, dtype):
            held = plants.stock(model, dtype)
            return SimpleNamespace(held=held, logits=lambda ids: held(torch.tensor([ids])).logits + 1)

        assert noted(with_invariance(awkward, candidate), "Batch invariance was not checked")


def test_a_missing_compiler_gets_a_clear_message(check, awkward, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(parity.ParityError, match='need a C\\+\\+ compiler, and "no-such-compiler" does not run'):
        check("tilelang", model=awkward)


def test_another_processor_never_gets_this_one_s_code(monkeypatch):
    own, macros = target.cpu_flags(), target._macros()
    monkeypatch.setattr(target, "_macros", lambda: f"{macros}\n#define __NEW_INSTRUCTIONS__ 1")
    assert target.cpu_flags() != own


def test_the_notebook(awkward, tmp_path):
    done = run("parity_lib", "run", "tilelang", cwd=tmp_path, model=awkward, dtype="float32", limit=14)
    assert done.returncode == 0, done.stdout + done.stderr
    report = tmp_path / "outputs" / "tilelang"
    names = {check["name"] for check in json.loads((report / "verdict.json").read_text())["checks"]}
    assert names >= {"answers (float32)", "kernels ran (float32)", "kernels against float64", "batch invariance"}
    evidence = parity.load_evidence(report)
    assert "an example softmax" in {trial.name for trial in evidence.trials}
    assert len(evidence.invariance) == 4 and not any(way.unequal for way in evidence.invariance)


def test_kernels_are_counted_in_each_request_to_a_cache(check):
    result = check("tilelang", caching=True, dtype="float32", limit=2, splits=[8])
    assert "calls of" in reason(result, "kernels ran (float32)")
