"""Each block on the candidate's own input: small faults show in 16 bits, and what honest ports do is no fault."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from conftest import failing, noted, reason, verdicts
from test_quantized_models import SIZES, saved
from test_streaming import NOTHING_FITS

import parity_lib
from parity_lib.core.evidence.scores import digest_of
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.engines.torch import model as torch_engine
from parity_lib.faults.registry import Fault, faults
from parity_lib.faults.site import stock
from parity_lib.passes import forward
from parity_lib.runtime.checkpoint import TORCH, find_checkpoint
from parity_lib.runtime.logits import span_logits
from parity_lib.runtime.runner import Load
from parity_lib.techniques.blocks import views
from parity_lib.techniques.blocks.evidence import Block, Blocks, Watched
from parity_lib.techniques.blocks.measure import BlockMeasurement
from parity_lib.techniques.blocks.parameters import BlockThresholds
from parity_lib.techniques.blocks.slices import all_clear, failing_blocks
from parity_lib.techniques.blocks.watch import watch_forward, watch_in_passing

FAULTS = faults()
PORT = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fused_llama.py"))
BLOCKS = "blocks (bfloat16)"


def only_16_bits(load):
    def candidate(model, dtype):
        if dtype == "float32":
            raise NotImplementedError
        return load(model, dtype)

    return candidate


def planted(change, value=None, layer=None):
    return only_16_bits((FAULTS[change] if isinstance(change, str) else Fault("own", change)).candidate(value, layer))


def port(change=lambda model: None):
    @torch.no_grad()
    def load(model, dtype):
        change(loaded := PORT["load"](model, dtype))
        return loaded

    return load


def off(result):
    return set(result.blocks().query("verdict == 'different'")["block"])


@pytest.fixture(scope="module")
def score(check, sensitive):
    return functools.partial(check, model=sensitive, passes=[forward()])


def slightly_less(site):
    site.after(site.layers[1].mlp, lambda output: output * 0.97)


def test_a_fault_under_the_limit_of_the_logits_is_found_in_its_block(score, tmp_path):
    result = score(planted(slightly_less), out=tmp_path / "report")
    assert failing(result) == {BLOCKS} and off(result) == {"model.layers.1.mlp"}
    assert "the error of model.layers.1.mlp is about" in result.sentence
    assert "the first is model.layers.1.mlp" in repr(views.heat_map(result))
    assert parity_lib.verify(tmp_path / "report").state == "verified"
    assert score(planted(slightly_less), blocks=False).passed


@pytest.mark.parametrize("positions", [slice(63, None, 64), slice(-1, None)])
def test_a_gross_fault_at_a_few_positions(score, positions):
    def edge(output):
        output[:, positions] *= 0.85
        return output

    assert off(score(planted(lambda site: site.after(site.layers[1].mlp, edge)))) == {"model.layers.1.mlp"}


def test_a_pass_has_its_heat_map_and_covers_decoding(eager):
    for precision in ("bfloat16", "float32"):
        assert "decode steps" in reason(eager, f"blocks ({precision})")
    assert {each.pass_id for each in eager.evidence.comparisons[0].block_errors.sequences} == {
        "forward",
        "alone",
        "batch",
    }
    assert repr(views.heat_map(eager)).startswith("All 17 blocks are within rounding")


def test_a_streamed_reference_gives_the_same_blocks(score):
    whole, streamed = (score(planted(slightly_less), memory_gb=each).blocks() for each in (None, NOTHING_FITS))
    assert whole.equals(streamed)


@pytest.mark.parametrize(
    ("applies", "where"),
    [
        (lambda output: output.shape[1] == 1, "of the steps in"),
        (lambda output: output.shape[1] == 1 < len(output), "of the steps in decoding in a batch"),
    ],
)
def test_a_fault_of_steps_alone(check, sensitive, applies, where):
    def change(site):
        site.after(site.layers[2].self_attn, lambda output: output * 0.9 if applies(output) else output)

    result = check(planted(change), model=sensitive)
    assert off(result) == {"model.layers.2.self_attn"} and where in reason(result, BLOCKS)


def test_decoding_with_no_cache_is_followed(check, workload):
    repeats = workload(*({"prompt": " again" * times} for times in range(1, 9)))
    result = check(FAULTS["cache_off"].candidate(), workload=repeats, dtype="float32")
    assert not off(result) and "decode steps" in reason(result, "blocks (float32)")


def test_mlx_is_watched_alone_and_in_a_batch(check):
    def leaky(model, dtype):
        import mlx.core as mx
        from mlx_lm.utils import load_model

        (loaded := load_model(Path(model))[0]).set_dtype(getattr(mx, dtype))
        mlp = loaded.layers[1].mlp
        mlp.__class__ = type("Leaky", (own := type(mlp),), {"__call__": lambda self, x: own.__call__(self, x) * 1.04})
        return loaded

    result = check(only_16_bits(leaky), max_tokens=4)
    assert off(result) == {"model.layers.1.mlp"} and not noted(result, "or not at every position")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("norm_epsilon", 7e-6, "uses a norm epsilon of 7e-06 where the reference uses 1e-05"),
        ("activation", "gelu_pytorch_tanh", "uses the activation gelu_pytorch_tanh where the reference uses gelu"),
        ("embedding_scale", 2.0, "scales its token embeddings by 2, but not the epsilon"),
    ],
)
def test_a_constant_that_rounding_hides_is_measured(score, tmp_path, name, value, words):
    result = score(planted(name, value), model=tiny.masked(tmp_path / "masked"), diagnose=True)
    assert failing(result) == {"constants (bfloat16)"} and words in result.sentence and words in result.causes[0]


def test_padding_is_no_other_scale(score, tmp_path):
    model = stock(tiny.masked(tmp_path / "masked"), "float32")
    model.get_input_embeddings().weight.data[model.config.pad_token_id] *= 0.01
    model.save_pretrained(tmp_path / "padded")
    tiny.tokenizer(wrap=True).save_pretrained(tmp_path / "padded")
    assert not failing(score(planted("padded_and_masked"), model=tmp_path / "padded", only=["proverb", "german"]))


def test_frequencies_that_only_long_texts_feel_are_measured(score, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    long = {"rope_parameters": rope | {"original_max_position_embeddings": 8192}, "max_position_embeddings": 131072}
    model = saved(transformers.LlamaConfig(**SIZES | long), tmp_path / "llama3")
    assert failing(score(planted("rope_factor", 8.0), model=model)) == {"constants (bfloat16)"}
    result = score(FAULTS["rope_factor"].candidate(8.0), model=model, diagnose=True)
    assert "RoPE scaling factor of 8 where the reference has 32" in result.causes[0]
    assert "layer 0, in model.layers.0.self_attn" in " ".join(result.causes)


class TestLeads:
    def test_a_setting_that_a_block_barely_feels(self, score):
        def load(model, dtype):
            rope = {"rope_type": "default", "rope_theta": 100_600.0}
            return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, rope_parameters=rope)

        result = score(only_16_bits(load))
        assert (
            "rope_theta = 100600.0 instead of 100000.0" in reason(result, "loaded settings (bfloat16)") and not result
        )

    def test_a_setting_with_no_effect_is_only_noted(self, score):
        result = score(planted(lambda site: site.set(site.config, "intermediate_size", 7)))
        assert result.passed and noted(result, "intermediate_size = 7 instead of 192")

    def test_slightly_other_tensors(self, score):
        def noisy(site):
            noise = torch.randn(128, 192, generator=torch.Generator().manual_seed(0))
            site.edit(site.layers[1].mlp.down_proj, "weight", lambda own: (own * (1 + 0.009 * noise)).to(own.dtype))

        result = score(planted(noisy), diagnose=True)
        assert result.causes[0].startswith("The candidate's tensor model.layers.1.mlp.down_proj.weight differs")
        assert failing(result) == {"loaded tensors (bfloat16)"} and "layers.1.mlp.down_proj.weight" in result.sentence

    def test_an_embedding_that_no_case_has_is_tried(self, score):
        inputs = score("torch", dtype="float32").evidence.inputs
        unused = max(set(range(tiny.VOCABULARY)) - {token for case in inputs.cases for token in case.ids})

        def zeroed(site):
            site.edit(site.model.model.embed_tokens, "weight", lambda own: own.index_fill(0, torch.tensor([unused]), 0))

        result = score(planted(zeroed), diagnose=True)
        assert off(result) == {"the embeddings"} and "embed_tokens.weight differs in 128" in " ".join(result.causes)


def smoothed(model):
    for block in model.trunk:
        scales = 2.0 ** torch.randint(-2, 3, block.second.gain.shape)
        block.second.gain.div_(scales)
        block.ffn.both.weight.mul_(scales)


def multiplier_outside(model):
    for block in model.trunk:
        block.mixer.out.weight.div_(4)
        block.forward = lambda x, block=block: (y := x + 4 * block.mixer(block.first(x))) + block.ffn(block.second(y))


def additions_left_to_the_next_layer(model):
    def fused(block, pair):
        x = pair[0] + pair[1] if isinstance(pair, tuple) else pair
        x = x + block.mixer(block.first(x))
        return block.ffn(block.second(x)), x

    for block in model.trunk:
        block.forward = functools.partial(fused, block)
    model.last.register_forward_pre_hook(lambda _, given: (given[0][0] + given[0][1],))


def layers_give_their_change(model):
    for block in model.trunk:
        block.forward = lambda x, block=block: (y := block.mixer(block.first(x))) + block.ffn(block.second(x + y))
    model.trunk.forward = lambda x: functools.reduce(lambda x, block: x + block(x), model.trunk, x)


def stream_scaled(model):
    for matrix in (model.table, *(part.out for block in model.trunk for part in (block.mixer, block.ffn))):
        matrix.weight.div_(8)
    for norm in (each for each in model.modules() if isinstance(each, PORT["Norm"])):
        norm.epsilon /= 64


def channels_permuted(model):
    order = torch.randperm(128)
    for name, parameter in model.named_parameters():
        parameter.copy_(parameter[order] if name.endswith(".out.weight") else parameter[..., order])


class TestAPortOfItsOwn:
    def test_its_blocks_are_paired_by_their_weights_and_order(self, score):
        result = score(port())
        pairs = result.blocks().set_index("block")["the candidate's"].dropna().to_dict()
        assert (
            result.verdict == "equivalent" and len(pairs) == 15 and not noted(result, "Each was compared together with")
        )
        assert [pairs[f"model.layers.2.{name}"] for name in ("post_attention_layernorm", "mlp")] == [
            "trunk.2.second",
            "trunk.2.ffn",
        ]

    @pytest.mark.parametrize(
        "change",
        [
            smoothed,
            multiplier_outside,
            additions_left_to_the_next_layer,
            layers_give_their_change,
            stream_scaled,
            channels_permuted,
        ],
    )
    def test_a_convention_is_no_fault(self, score, change):
        assert score(port(change)).verdict == "equivalent"

    @pytest.mark.parametrize("convention", [smoothed, multiplier_outside, additions_left_to_the_next_layer])
    def test_a_convention_hides_no_fault(self, score, convention):
        def both(model):
            convention(model)
            model.trunk[1].ffn.out.weight[:, -8:] = 0

        assert off(score(only_16_bits(port(both)))) == {"model.layers.1.mlp"}

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (
                lambda model: model.trunk[1].mixer.qkv.weight[-16:].mul_(1.2),
                "model.layers.1.self_attn.v_proj.weight differs",
            ),
            (lambda model: [setattr(block.mixer, "base", 10_000) for block in model.trunk], "RoPE base 10000 where"),
        ],
    )
    def test_the_tensor_or_the_constant_is_named(self, score, change, words):
        result = score(only_16_bits(port(change)), diagnose=True)
        assert words in result.causes[0] and ".mixer in the candidate)" in " ".join(result.causes)


def test_a_scale_before_a_norm_is_the_ports_own_choice(score, tmp_path):
    def halved(site):
        for layer in site.layers:
            site.after(layer.self_attn, lambda output: output / 2)
            site.set(layer.post_attention_layernorm, "eps", layer.post_attention_layernorm.eps / 4)

    model = saved(transformers.Gemma2Config(**SIZES), tmp_path / "gemma2")
    assert score(Fault("halved", halved).candidate(), model=model).passed
    nearly_lost = Fault("lost", lambda site: site.after(site.layers[1].mlp, lambda output: output * 0.002))
    result = score(nearly_lost.candidate(), model=model, diagnose=True)
    assert "in model.layers.1.mlp:" in result.causes[0] and "epsilon" not in " ".join(result.causes)


def biases_in_the_mlp(site):
    for layer in site.layers:
        bias = layer.attention.dense.bias
        site.edit(layer.mlp.dense_4h_to_h, "bias", lambda own, bias=bias: own + bias)
        site.edit(layer.attention.dense, "bias", torch.zeros_like)


def biases_in_the_layer(site):
    for layer in site.layers:
        site.after(layer, lambda output, bias=layer.attention.dense.bias: output + bias)
        site.edit(layer.attention.dense, "bias", torch.zeros_like)


def centred(site):
    site.edit(site.model.get_input_embeddings(), "weight", lambda own: own - own.mean(1, keepdim=True))
    for last in (each for layer in site.layers for each in (layer.attention.dense, layer.mlp.dense_4h_to_h)):
        for name in ("weight", "bias"):
            site.edit(last, name, lambda own: own - own.mean(0))


@pytest.fixture(scope="module")
def with_biases(tmp_path_factory):
    tiny.seed()
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES | {"tie_word_embeddings": False}))
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) if name.endswith("bias") else 0
    return tiny.save(model, tiny.tokenizer(), tmp_path_factory.mktemp("neox"))


@pytest.mark.parametrize("change", [biases_in_the_mlp, biases_in_the_layer, centred])
def test_an_offset_that_moves_or_that_a_norm_removes_is_no_fault(score, with_biases, change):
    assert score(Fault("moved", change).candidate(), model=with_biases).verdict == "equivalent"


def test_an_offset_that_is_lost_is_blamed_on_its_block(score, with_biases):
    result = score(
        planted(lambda site: site.edit(site.layers[1].attention.dense, "bias", torch.zeros_like)), model=with_biases
    )
    assert off(result) == {"gpt_neox.layers.1.attention"}


def test_rope_tables_in_float16_have_the_same_frequencies(score, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}}
    model = saved(transformers.LlamaConfig(**SIZES | rope), tmp_path / "llama")
    in_half = planted(
        lambda site: site.rotate(lambda _, own: lambda x, *more, **options: own(x.half(), *more, **options))
    )
    assert score(in_half, model=model, dtype="float16").verdict == "identical"


def test_another_choice_at_a_routers_tie_is_no_fault_and_a_wrong_expert_is(score, tmp_path):
    def coarse_router(site):
        for layer in site.layers:
            site.before(layer.mlp.gate, lambda given, options: ((given[0] * (1 + 0.01 * given[0].cos()),), options))

    def one_expert(site):
        site.edit(site.layers[1].mlp.experts, "down_proj", lambda own: torch.cat([own[:2] * 1.1, own[2:]]))

    experts = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 16, "norm_topk_prob": True}
    fine = saved(transformers.Qwen3MoeConfig(**SIZES, **experts), tmp_path / "fine")
    assert not off(score(planted(coarse_router), model=fine))
    assert off(score(planted(one_expert), model=tiny.mixture(tmp_path / "mixture", steps=0))) == {"model.layers.1.mlp"}


class TestWhatItVouchesFor:
    @pytest.fixture
    def wrecked(self, llama_copy):
        """A constant of 3,000 in its logits, which bfloat16 holds to the nearest 16."""
        model = stock(str(llama_copy), "float32")
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.config.tie_word_embeddings = False
        with torch.no_grad():
            model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 3, 300 / model.model.norm.weight[0]
        model.save_pretrained(llama_copy)
        return llama_copy

    def test_an_honest_path_passes_where_16_bits_wreck_the_logits(self, score, wrecked):
        honest = planted("product_split_in_two")
        assert verdicts(score(honest, model=wrecked, blocks=False))["rounding floor"] == "inconclusive"
        result = score(honest, model=wrecked)
        assert result.verdict == "equivalent" and noted(result, "only a large fault would show there: the head")

    def test_a_changed_tensor_of_a_coarse_block_does_not_pass(self, score, wrecked):
        def slightly_off(site):
            site.edit(site.model.lm_head, "weight", lambda weight: weight + 0.02 * weight.flip(1))

        assert score(planted(slightly_off), model=wrecked).verdict == "inconclusive"

    def test_an_engine_that_hooks_do_not_change_is_watched_as_it_scores(self, llama, tmp_path):
        runner = torch_engine.load(Load(TORCH, find_checkpoint(llama), "float32"))
        span, calls = ScoringRequest((5, 6, 7, 8)), []
        runner.model.register_forward_hook(lambda *_: calls.append(1))
        watch_in_passing(runner, {"case": span}, tmp_path / "activations")
        logits = span_logits(runner, span)
        seen, digest = watch_forward(runner, "case", span, tmp_path / "activations")
        assert len(calls) == 1 and seen.span.ids == span.ids and digest == digest_of(logits)

    @pytest.mark.parametrize("where", ["late rows", "late steps", "past what is watched"])
    def test_what_only_the_wrecked_logits_cover_does_not_pass(self, check, wrecked, where):
        steps = []

        def silenced(call):
            value = call.value.clone()
            steps[:] = [*steps, 1] if call.query.shape[2] == 1 else []
            if where == "late rows":
                value[4:] = 0
            elif where == "late steps" and len(steps) > 9:
                value[:] = 0
            elif where == "past what is watched":
                value[:, :, 600:] = 0
            return call.but(value=value)

        given = {"max_tokens": 20} if where == "late steps" else {"cross": 700} if "past" in where else {}
        assert not check(planted(lambda site: site.attend(silenced), layer=1), model=wrecked, **given)

    @pytest.mark.parametrize("faulty_when_watched", [False, True])
    def test_a_path_that_changes_when_it_is_watched_neither_passes_nor_is_blamed(
        self, score, wrecked, faulty_when_watched
    ):
        def shy(site):
            mlp = site.layers[1].mlp
            site.after(
                mlp, lambda output: output * 0.9 if (len(mlp._forward_hooks) > 1) == faulty_when_watched else output
            )
            site.after(site.layers[0].mlp, lambda output: output * 1.004)

        result = score(planted(shy), model=wrecked)
        assert result.verdict == "inconclusive" and noted(result, "Hooking its blocks changed its outputs")


def test_the_rate_of_false_alarms_is_as_stated():
    rng, thresholds = np.random.default_rng(0), BlockThresholds(block_false_alarm=0.05)
    given = {
        "blocks": [Block(name=str(at), kind="block", layer=at) for at in range(40)],
        "sequences": [Watched(case="a", pass_id="forward", length=300, prompt=300)],
    }

    def alarms(share):
        draws = (np.where(rng.random((40, 300)) < share, 2.0, 0.0) for _ in range(200))
        found = (Blocks(**given, layers=40, floors=np.ones(40), peaks=np.ones(40), log_ratios=each) for each in draws)
        return np.mean([bool(failing_blocks(each, "bfloat16", thresholds)) for each in found])

    assert alarms(thresholds.block_off) <= 0.05 and alarms(3 * thresholds.block_off) == 1


def test_an_error_that_only_a_peak_of_the_floor_excuses_needs_the_whole_floor():
    def found(usual_floor):
        errors, floor = np.ones(200), np.full(200, usual_floor)
        errors[[63, 127]], floor[[63, 127]] = 150, 10
        return Blocks(
            blocks=[Block(name="mlp", kind="block", layer=0)],
            layers=1,
            sequences=[Watched(case="a", pass_id="forward", length=200, prompt=200)],
            log_ratios=np.log(errors / floor)[None],
            floors=np.array([usual_floor]),
            peaks=np.array([10 / usual_floor]),
        )

    limits = "bfloat16", BlockThresholds()
    assert not failing_blocks(found(1.0), *limits) and failing_blocks(found(3.0), *limits)
    assert not all_clear(found(1.0), *limits)


class TestDoubts:
    """One case's errors are raised by hand, as if it magnified rounding, and the candidate is looked at again."""

    def looked_at_again(self, score, sensitive, candidate):
        result = score(candidate)
        pass_ = result.evidence.comparisons[0].passes[0]
        rows = (result.analyses[0].positions["forward"]["case"] == "tide-63").to_numpy()
        pass_.error.bands[rows], pass_.error.kl[rows] = 2.3**2 * pass_.floor.bands[rows], 2.3**2 * pass_.floor.kl[rows]
        doubted = parity_lib.judge(result.evidence)
        assert doubted.verdict == "inconclusive"
        settings = parity_lib.Settings(model=sensitive, candidate=candidate, workload="quick", diagnose=True)
        return parity_lib.diagnose(doubted, settings)

    def test_its_blocks_settle_it(self, score, sensitive):
        result = self.looked_at_again(score, sensitive, planted("sums_reversed"))
        assert result.verdict == "equivalent" and "tide-63" in reason(result, "blocks of doubtful cases (bfloat16)")

    @pytest.mark.parametrize(("positions", "verdict"), [(slice(None), "different"), (slice(62, None), "inconclusive")])
    def test_a_fault_of_that_case_alone_is_not_settled(self, score, sensitive, positions, verdict):
        def at_63_tokens(output):
            output[:, positions] *= 0.93 if output.shape[1] == 63 else 1
            return output

        candidate = planted(lambda site: site.after(site.layers[2].mlp, at_63_tokens))
        assert self.looked_at_again(score, sensitive, candidate).verdict == verdict


def test_a_run_with_no_pass_to_watch_says_so(check):
    result = check("torch", caching=True, dtype="float32")
    assert noted(result, "that needs the forward pass") and not noted(result, "can be hooked")


@pytest.fixture
def floor_paths(monkeypatch):
    """How many paths gave the floor of the blocks, at each precision."""
    counts, blocks = {}, BlockMeasurement.blocks
    monkeypatch.setattr(
        BlockMeasurement, "blocks", lambda work: counts.update({work.precision: len(work.floors)}) or blocks(work)
    )
    return counts


def test_blocks_that_pass_under_a_part_of_the_floor_need_no_more_of_it(check, floor_paths):
    assert check("torch+eager", dtype="bfloat16", passes=[forward()]).passed
    assert floor_paths["bfloat16"] == 1 and floor_paths["float32"] < 2


def test_no_block_is_blamed_under_a_part_of_the_floor(check, floor_paths):
    def scale(model):
        model.model.layers[1].mlp.register_forward_hook(lambda _module, _given, output: 1.2 * output)

    def load(model, dtype):
        scale(loaded := transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)))
        return loaded

    assert "model.layers.1.mlp" in off(check(load, dtype="bfloat16", passes=[forward()]))
    assert floor_paths == {"bfloat16": 2, "float32": 2}
