"""Build a small laya checkpoint with laya's own code, to try the laya report where the published one is out of reach.

Usage: python examples/laya_checkpoint.py FOLDER
"""

import sys

import tokenizers
import torch
import transformers
from laya.common import DecisionModel, build_sequence, collate_items
from laya.train import save_checkpoint

from parity_lib import load_workload

SPECIAL = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
HEAD_WIDTH = 64
LOGIT_SPREAD = 2.0
DESCRIPTION = (
    "Not a published laya model, but a ModernBERT of {layers} layers and width {width} under laya's head, built by "
    "examples/laya_checkpoint.py. Its weights are random, and scaled so that its answers are sharp. They mean nothing."
)


def build(folder: str, layers: int = 4, width: int = 128, window: int = 128, **settings: object) -> str:
    """`settings` go into laya's config."""
    torch.manual_seed(0)
    cases = load_workload("presets").cases
    words = tokenizer([f"{case.laya} {case.state}" for case in cases])
    encoder = transformers.ModernBertConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_WIDTH,
        local_attention=window,
        initializer_range=1.5 * width**-0.5,  # by default, attention would be flat and positions would hardly matter
        **{f"{name}_id": getattr(words, f"{name}_id") for name in ("pad_token", "cls_token", "sep_token")},
        bos_token_id=None,
        eos_token_id=None,
    )
    config = {
        "description": DESCRIPTION.format(layers=layers, width=width),
        "encoder": "modernbert",
        "head_layers": 2,
        "act_costs": {"escalate": 0.5},
        "amp_dtype": "bf16",
        "max_len": 512,
        "head_max_len": 192,
    } | settings
    model = DecisionModel(transformers.ModernBertModel(encoder), config["head_layers"], n_act=2).eval()
    sharpen(model, words, [case.state for case in cases[::20]])
    save_checkpoint(model, words, config, folder)
    return folder


def tokenizer(texts: list[str]) -> transformers.PreTrainedTokenizerFast:
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 2048, special_tokens=list(SPECIAL.values()), show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()), **SPECIAL)


@torch.no_grad()
def sharpen(model: DecisionModel, words: transformers.PreTrainedTokenizerFast, states: list[str]) -> None:
    """A fresh head gives every option nearly the same probability, and a fault would hardly move it."""
    question = {"t": "choice", "ins": "Which team?", "crit": dict.fromkeys(["billing", "sales", "security", "other"])}
    rows = [build_sequence(words, state, question, max_len=128) for state in states]
    batch = collate_items([[{"ids": ids, "markers": at, "qtype": 0} for ids, at in rows]], words.pad_token_id)
    logits, _ = model(*(batch[name] for name in ("input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype")))
    scale, last = LOGIT_SPREAD / logits.std(dim=1).mean(), model.scorer[-1]
    last.weight *= scale
    last.bias.copy_(scale * (last.bias - logits.mean()))


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    build(folder)
