"""Tiny models, built and briefly trained on the spot. Untrained ones are near-uniform, and would hide faults."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from parity_lib import load_workload

VOCABULARY = 701
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Groups of 4 heads over 2 KV heads, so that a mix-up of the two shows; MLX quantizes widths that 64 divides.
DECODER = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3,
    "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 1024, "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0}, "bos_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": True,
}  # fmt: skip
ENCODER = {
    "vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 3,
    "num_attention_heads": 3, "max_position_embeddings": 1024, "local_attention": 16, "initializer_range": 0.1,
    "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 1, "sep_token_id": 1, "pad_token_id": 2,
}  # fmt: skip


def texts():
    return [case.text for case in load_workload("sample").cases] + ["Answer Yes or No. A B C D E F 1 2 3 4 5"] * 5


def tokenizer(size=VOCABULARY, wrap=False):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts(), size, special_tokens=["<s>", "</s>", "<pad>", "<mask>"], show_progress=False)
    if wrap:
        bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        chat_template=None if wrap else TEMPLATE,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"},
    )


def next_token_loss(model, batch):
    return model(input_ids=batch, labels=batch).loss


def train(model, words, steps=90, loss=next_token_loss, corpus=None):
    stream = torch.tensor([token for text in corpus or texts() for token in [*words.encode(text), 1]])
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for _ in range(steps):
        batch = torch.stack([stream[start : start + 96] for start in torch.randint(len(stream) - 96, (6,))])
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save(model, words, folder):
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def llama(folder):
    """Stored in float32, with the RoPE base where hub checkpoints have it as well as where transformers puts it."""
    torch.manual_seed(0)
    words = tokenizer()
    save(train(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), words), words, folder)
    edit_json(folder / "config.json", rope_theta=100_000.0)
    return str(folder)


def drafter(folder):
    """A smaller Llama with the same tokenizer."""
    torch.manual_seed(1)
    words = tokenizer()
    smaller = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | smaller))
    save(train(model, words, steps=120), words, folder)
    edit_json(folder / "config.json", rope_theta=100_000.0)
    return str(folder)


def with_mtp_head(folder):
    """A Qwen3.5, with a recurrent layer and an attention layer, and a head for the token after next.

    They learn a few short texts nearly by heart, so that the head is often right, and not always.
    """
    torch.manual_seed(0)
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


def mixture(folder):
    torch.manual_seed(0)
    words = tokenizer()
    config = transformers.MixtralConfig(
        **DECODER | {"intermediate_size": 48}, num_local_experts=6, num_experts_per_tok=2
    )
    return save(train(transformers.MixtralForCausalLM(config), words, steps=50), words, folder)


def masked(folder):
    torch.manual_seed(0)
    return save(
        transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**ENCODER)), tokenizer(wrap=True), folder
    )


def classifier(folder, labels=3):
    torch.manual_seed(0)
    config = transformers.ModernBertConfig(**ENCODER, num_labels=labels, classifier_pooling="mean")
    return save(transformers.ModernBertForSequenceClassification(config), tokenizer(wrap=True), folder)
