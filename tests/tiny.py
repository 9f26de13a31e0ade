"""Tiny models, built and briefly trained on the spot. Untrained ones are near-uniform, and would hide faults."""

import json

import tokenizers
import torch
import transformers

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


def train(model, words, steps=90):
    stream = torch.tensor([token for text in texts() for token in [*words.encode(text), 1]])
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for _ in range(steps):
        batch = torch.stack([stream[start : start + 96] for start in torch.randint(len(stream) - 96, (6,))])
        model(input_ids=batch, labels=batch).loss.backward()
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
