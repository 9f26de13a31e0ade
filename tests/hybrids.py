"""A tiny Qwen3.5, with a recurrent layer and an attention layer, laid out so that MLX and MTPLX read it too."""

import json
import shutil

import tiny
import transformers
from safetensors.torch import load_file, save_file

HEAD = {
    "mtp.layers.0.eh_proj": "mtp.fc",
    "mtp.layers.0.enorm": "mtp.pre_fc_norm_embedding",
    "mtp.layers.0.hnorm": "mtp.pre_fc_norm_hidden",
    "mtp.layers.0.post_norm": "mtp.norm",
    "mtp.layers.0.mtp_block": "mtp.layers.0",
}


def untrained(folder):
    """Its weights are large enough for its state to matter."""
    tiny.seed()
    own = {
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2, "rope_parameters": None, "initializer_range": 0.1,
    }  # fmt: skip
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**tiny.DECODER | own))
    tiny.save(model, tiny.tokenizer(), folder)
    return _as_published(folder)


def with_mtp_head(folder):
    def renamed(name):
        return next((name.replace(old, new) for old, new in HEAD.items() if name.startswith(old)), name)

    tiny.with_mtp_head(folder)
    weights = folder / "model.safetensors"
    save_file({renamed(name): tensor.clone() for name, tensor in load_file(weights).items()}, weights, {"format": "pt"})
    return _as_published(folder, mtp_num_hidden_layers=1)


def with_long_keys(source, folder):
    """The recurrent layer's queries and keys so long that the epsilon in their norm has no effect."""
    weights = shutil.copytree(source, folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.layers.0.linear_attn.conv1d.weight"][:64] *= 100
    save_file(tensors, weights, {"format": "pt"})
    return str(folder)


def _as_published(folder, **more):
    text = json.loads((folder / "config.json").read_text()) | {"full_attention_interval": 2, **more}
    tiny.edit_json(folder / "config.json", model_type="qwen3_5", text_config=text)
    # For this model type transformers builds Qwen's tokenizer, which would add this token past the vocabulary.
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<mask>", "<|endoftext|>"))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)
