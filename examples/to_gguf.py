"""Write a plain Llama with a byte-level BPE tokenizer, such as SmolLM2, as a GGUF file for llama.cpp.

Usage: python examples/to_gguf.py MODEL FILE [float32|float16]

It exists so that the tests and the committed report need no checkout of llama.cpp. For a model of your own, use
llama.cpp's convert_hf_to_gguf.py, which knows every architecture and tokenizer.
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

from parity_lib.runtime.checkpoint import find_checkpoint

FILE_TYPES = {"float32": gguf.LlamaFileType.ALL_F32, "float16": gguf.LlamaFileType.MOSTLY_F16}


def convert(model, path, dtype="float32", edit=lambda writer: None):
    """`edit` gets the writer after the metadata are set, and may set some again."""
    checkpoint = find_checkpoint(str(model))
    config = checkpoint.config
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    if config["model_type"] != "llama" or config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise SystemExit(f"{model} is not a plain Llama; use llama.cpp's convert_hf_to_gguf.py")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(FILE_TYPES[dtype])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    add_tokenizer(writer, checkpoint.folder)
    edit(writer)
    add_tensors(writer, checkpoint.folder, config, dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(tokenizer["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in range(len(vocabulary))]
    )
    rest = gguf.SpecialVocab(folder, load_merges=True)
    rest.add_special_token["bos"] = False
    rest.add_to_gguf(writer, quiet=True)


def add_tensors(writer, folder, config, dtype):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            values = tensor.float().numpy()
            if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            stored = values.astype(dtype) if values.ndim > 1 else values
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)


if __name__ == "__main__":
    convert(*sys.argv[1:])
