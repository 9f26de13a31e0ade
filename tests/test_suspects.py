"""Each fault changes the models that it applies to, and leaves them as they were."""

import pytest
import tiny
import torch
import transformers

from parity_lib.faults import attention, layers, positions
from parity_lib.faults.registry import faults

SMALL = tiny.DECODER | {"hidden_size": 48, "intermediate_size": 20, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"initializer_range": 0.3, "vocab_size": 50}
SCALED = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500_000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 256}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
ARCHITECTURES = {
    "Qwen2ForCausalLM": SMALL | {"rope_parameters": YARN},
    "Phi3ForCausalLM": SMALL
    | {"rope_parameters": LONG, "original_max_position_embeddings": 256, "pad_token_id": 2, "hidden_size": 64},
    "LlamaForCausalLM": SMALL | {"rope_parameters": SCALED, "tie_word_embeddings": False},
    "MixtralForCausalLM": SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20},
    "Qwen3ForCausalLM": SMALL,
    "Gemma2ForCausalLM": SMALL | {"sliding_window": 20, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "GPT2LMHeadModel": {"n_embd": 24, "n_layer": 2, "n_head": 2, "vocab_size": 50, "initializer_range": 0.3},
    "ModernBertForMaskedLM": tiny.ENCODER | {"vocab_size": 50, "num_hidden_layers": 2},
}
IDS = torch.arange(270)[None] * 7 % 50
MODULES = {module.__name__ for module in (attention, layers, positions)}
FORWARD = {name: entry for name, entry in faults().items() if entry.change.__module__ in MODULES}


def build(architecture):
    tiny.seed()
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**ARCHITECTURES[architecture])).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.fixture(scope="module")
def models():
    return {architecture: build(architecture) for architecture in ARCHITECTURES}


@pytest.mark.parametrize("name", FORWARD)
@torch.no_grad()
def test_a_fault_takes_effect_and_is_undone(models, name):
    applicable = [model for model in models.values() if FORWARD[name].applies(model)]
    assert applicable
    for model in applicable:
        ids = IDS[:, :200] if name == "longrope_always_long" else IDS
        right = model(ids).logits
        with FORWARD[name].planted(model):
            wrong = model(ids).logits
        assert torch.equal(wrong, right) == (name == "float16_overflow"), type(model)
        assert torch.equal(model(ids).logits, right)


@pytest.mark.parametrize("name", ["rope_base", "rope_pair_layout", "attention_scale", "norm_epsilon", "activation"])
@torch.no_grad()
def test_a_fault_stays_in_its_layer(models, name):
    model = models["LlamaForCausalLM"]
    right = model(IDS, output_hidden_states=True).hidden_states
    with FORWARD[name].planted(model, layer=1):
        wrong = model(IDS, output_hidden_states=True).hidden_states
    assert [torch.equal(one, other) for one, other in zip(right, wrong, strict=True)] == [True, True, False]


@torch.no_grad()
def test_the_models_own_value_is_no_fault(models):
    for model in models.values():
        right = model(IDS).logits
        for entry in FORWARD.values():
            if entry.applies(model) and (own := entry.own(model)) is not None:
                with entry.planted(model, own):
                    assert torch.allclose(model(IDS).logits, right, atol=1e-4), (entry.name, type(model))


def test_what_a_model_lacks_is_skipped(models):
    assert not any(FORWARD[name].applies(models["GPT2LMHeadModel"]) for name in ("rope_base", "window"))
