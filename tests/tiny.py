"""Tiny models, built and briefly trained on the spot. Untrained ones are near-uniform, and would hide faults."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from parity_lib.faults import tiny as builders
from parity_lib.faults.tiny import (
    DECODER,
    VOCABULARY,
    edit_json,
    save,
    tokenizer,
    train,
)
from parity_lib.miniatures.tokenizer import TEMPLATE, texts  # noqa: F401

ENCODER = {
    "vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 3,
    "num_attention_heads": 3, "max_position_embeddings": 1024, "local_attention": 16, "initializer_range": 0.1,
    "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 1, "sep_token_id": 1, "pad_token_id": 2,
}  # fmt: skip
SEED = 0
"""Set by `pytest --model-seed`. Training differs between processors, so a test must pass with any seed."""


def seed():
    """Call this before building a model."""
    torch.manual_seed(SEED)


def drafter(folder):
    return builders.drafter(folder, seed=SEED + 1)


def mixture(folder, seed=0, **more):
    return builders.mixture(folder, seed=SEED + seed, **more)


def llama(folder):
    """Stored in float32, with the RoPE base where hub checkpoints have it as well as where transformers puts it."""
    seed()
    words = tokenizer()
    save(train(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), words), words, folder)
    edit_json(folder / "config.json", rope_theta=100_000.0)
    return str(folder)


def sensitive(folder):
    """An untrained Llama whose weights are so large that each token depends on all before it. It never stops.

    A trained one mostly follows its last token, so a fault in its cache changes its tokens only by luck.
    """
    seed()
    own = {"initializer_range": 0.15, "tie_word_embeddings": False}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | own))
    model.lm_head.weight.data[model.config.eos_token_id] = 0
    save(model, tokenizer(), folder)
    edit_json(folder / "config.json", rope_theta=100_000.0)
    return str(folder)


def partly_right(target, folder):
    """A drafter that is the target with a head that scores every third token 0: right on the others, wrong on those."""
    weights = shutil.copytree(target, folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["lm_head.weight"][::3] = 0
    save_file(tensors, weights, {"format": "pt"})
    return str(folder)


def untie_head(folder):
    """The same model, with a copy of its embeddings as a head of its own."""
    weights = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, weights, {"format": "pt"})
    edit_json(folder / "config.json", tie_word_embeddings=False)
    return str(folder)


def with_mtp_head(folder):
    """A Qwen3.5, with a recurrent layer and an attention layer, and a head for the token after next.

    They learn a few short texts nearly by heart, so that the head is often right, and not always.
    """
    seed()
    words = tokenizer()
    own = {
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_mtp_layers": 1,
        "mtp_layer_types": ["full_attention"], "rope_parameters": None,
    }  # fmt: skip
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**DECODER | own))
    head = MtpModel(model, 1)

    def both_losses(_, batch):
        output = model(input_ids=batch, labels=batch, output_hidden_states=True)
        positions = torch.arange(1, batch.shape[1]).expand(len(batch), -1)
        states = head.forward_layer(0, output.hidden_states[-1][:, :-1], positions, None, input_ids=batch[:, 1:])
        return output.loss + torch.nn.functional.cross_entropy(head.shared_head(states)[:, :-1].mT, batch[:, 2:])

    train(torch.nn.ModuleList([model, head]), words, steps=70, loss=both_losses, corpus=[" ".join(texts()[:16])])
    save(model, words, folder)
    tensors = {f"mtp.layers.{name}": tensor for name, tensor in head.layers.state_dict().items()}
    weights = folder / "model.safetensors"
    save_file(
        {name: tensor.clone() for name, tensor in load_file(weights).items()} | tensors, weights, {"format": "pt"}
    )
    return str(folder)


def masked(folder):
    seed()
    return save(
        transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**ENCODER)), tokenizer(wrap=True), folder
    )


def classifier(folder, labels=3):
    seed()
    config = transformers.ModernBertConfig(**ENCODER, num_labels=labels, classifier_pooling="mean")
    return save(transformers.ModernBertForSequenceClassification(config), tokenizer(wrap=True), folder)
