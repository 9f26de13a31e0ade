"""A config for an architecture that is named by its `model_type`, laid out as checkpoints on the hub are."""

import copy
import json
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as ENCODER_DECODERS

from parity_lib.common.strict_yaml import parse, typed
from parity_lib.miniatures.changes import older_rope
from parity_lib.miniatures.sizes import Config

TABLE = Path(__file__).with_name("published.yaml")
OF_THE_LIBRARY = ("transformers_version", "_name_or_path", "id2label", "label2id", "dtype")


@cache
def _table() -> dict[str, Config]:
    return typed(parse(TABLE.read_text(encoding="utf-8")))


def causal_types() -> list[str]:
    """Without the encoders and the halves of encoder-decoders that can be told to decode."""
    return sorted(CAUSAL.keys() - MASKED.keys() - ENCODER_DECODERS.keys())


def known_types() -> list[str]:
    return sorted({*CAUSAL, *WITH_IMAGES, *MASKED})


def published(model_type: str) -> Config:
    """transformers' defaults, with the settings of a well-known checkpoint where the table has them."""
    own = copy.deepcopy(_table().get(model_type, {}))
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(own))
    stated = _in_every_spelling(config, own)
    if "text_config" in stated:
        stated["text_config"] = _in_every_spelling(config.text_config, own.get("text_config", {}))
    return with_a_class(stated)


def with_a_class(stated: Config) -> Config:
    """A config that names none is taken for a language model's."""
    kind, classes = (
        stated["model_type"],
        (WITH_IMAGES, CAUSAL) if stated.get("text_config") else (MASKED, CAUSAL, WITH_IMAGES),
    )
    return stated | {
        "architectures": stated.get("architectures") or [each[kind] for each in classes if kind in each][:1]
    }


def _in_every_spelling(config: Any, own: Config) -> Config:
    """A port reads the names that the first checkpoints had. Each is there, so that only its logic is in question."""
    stated = {name: value for name, value in config.to_dict().items() if name not in OF_THE_LIBRARY}
    stated |= {alias: stated[name] for alias, name in config.attribute_map.items() if name in stated}
    rope = stated.get("rope_parameters") or {}
    if "rope_type" in rope:
        stated |= older_rope(rope)
    return json.loads(json.dumps(stated | {name: each for name, each in own.items() if name not in config.sub_configs}))
