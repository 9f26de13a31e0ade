"""Tiny models to plant faults in, built and briefly trained on the spot. Untrained ones would hide faults."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from parity_lib.miniatures.tokenizer import texts
from parity_lib.miniatures.tokenizer import tokenizer as small_tokenizer

VOCABULARY = 701
# Groups of 4 heads over 2 KV heads, so that a mix-up of the two shows; MLX quantizes widths that 64 divides.
DECODER = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3,
    "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 1024, "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0}, "bos_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": True,
}  # fmt: skip


def tokenizer(size: int = VOCABULARY, wrap: bool = False) -> Any:
    return small_tokenizer(size, wrap)


def next_token_loss(model: Any, batch: Any) -> Any:
    return model(input_ids=batch, labels=batch).loss


def train(
    model: Any,
    words: Any,
    steps: int = 90,
    loss: Callable[[Any, Any], Any] = next_token_loss,
    corpus: list[str] | None = None,
) -> Any:
    stream = torch.tensor([token for text in corpus or texts() for token in [*words.encode(text), 1]])
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for _ in range(steps):
        batch = torch.stack([stream[start : start + 96] for start in torch.randint(len(stream) - 96, (6,))])
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save(model: Any, words: Any, folder: Path) -> str:
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drafter(folder: Path, seed: int = 1) -> str:
    """A one-layer Llama with the same tokenizer as the others."""
    torch.manual_seed(seed)
    words = tokenizer()
    smaller = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | smaller))
    save(train(model, words, steps=120), words, folder)
    edit_json(folder / "config.json", rope_theta=100_000.0)
    return str(folder)


def mixture(folder: Path, seed: int = 0, steps: int = 50, **changes: Any) -> str:
    """A Mixtral that sends each token to 2 of 6 experts."""
    torch.manual_seed(seed)
    words = tokenizer()
    config = transformers.MixtralConfig(
        **DECODER | {"intermediate_size": 48} | changes, num_local_experts=6, num_experts_per_tok=2
    )
    return save(train(transformers.MixtralForCausalLM(config), words, steps), words, folder)
