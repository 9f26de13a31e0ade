"""The config and the tensor names of an export: the source's, and what a runtime needs to read them rightly."""

import re
from collections.abc import Collection
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.precision import Precision

MEDIA_KEYS = ("vision_config", "audio_config")
FROM_THE_WRAPPER = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")


def export_config(config: dict[str, Any], dtype: Precision, mtp: Collection[str], unwrap: bool) -> dict[str, Any]:
    """`mtp` are the names of the MTP head's tensors. To `unwrap` is to keep the text model's config alone."""
    outer = {key: value for key, value in config.items() if key not in (*MEDIA_KEYS, "_name_or_path")}
    text = outer.get("text_config")
    if unwrap and text:
        outer = {key: outer[key] for key in FROM_THE_WRAPPER if key in outer} | text
        outer["architectures"] = [_causal_class(text.get("model_type"))]
    elif text:
        outer["text_config"] = text | _rope(text) | _mtp(text, mtp) | _dtype(text, dtype)
    return outer | _rope(outer) | _mtp(outer, mtp) | _dtype(outer, dtype)


def unwrapped(name: str) -> str:
    """A tensor's name in the text model alone."""
    return re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")


def _causal_class(model_type: str | None) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ParityError(
            f'transformers has no causal model of the type "{model_type}", so its text model cannot be exported alone'
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def _dtype(config: dict[str, Any], dtype: Precision) -> dict[str, Any]:
    return {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 nests these, and a runtime that looks for the older keys falls back on a default in silence."""
    nested = config.get("rope_parameters") or {}
    if "rope_theta" not in nested or config.get("rope_scaling"):
        return {}
    older = {key: nested[key] for key in ("rope_theta", "partial_rotary_factor") if key in nested}
    return older | (
        {} if nested.get("rope_type", nested.get("type")) in (None, "default") else {"rope_scaling": nested}
    )


def _mtp(config: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Qwen3.5 declares its head under a key that transformers does not read."""
    layers = config.get("mtp_num_hidden_layers")
    if not layers or "num_mtp_layers" in config or not any(".self_attn." in name for name in names):
        return {}
    return {"num_mtp_layers": layers, "mtp_layer_types": ["full_attention"] * layers}
