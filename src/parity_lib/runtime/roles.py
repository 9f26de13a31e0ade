"""What a tensor is for, by its name."""

import re
from typing import Any, Literal

Role = Literal["text", "mtp", "media", "buffer"]
"""Media: of a vision or audio tower. Buffer: computed from the config, so that a loader needs no copy of it."""

WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")
MTP = re.compile(r"(^|\.)(mtp[._]|nextn\.)")
MEDIA = re.compile(r"(^|\.)(visual|(vision|audio)_(tower|model|encoder)|embed_(vision|audio)|multi_modal_projector)\.")
BUFFER = re.compile(r"(inv_freq|\.attn\.(masked_)?bias|position_ids|^rope_(freqs|factors_\w+)\.weight)$")
LAYER = re.compile(r"^(?:layers|blk)\.(\d+)\.")


def role_of(name: str, config: dict[str, Any]) -> Role:
    """Some models keep their MTP head as layers past the last one."""
    text, layer = config.get("text_config", config), LAYER.match(WRAPPERS.sub("", name))
    if BUFFER.search(name):
        return "buffer"
    if MEDIA.search(name):
        return "media"
    beyond = layer is not None and int(layer[1]) >= text.get("num_hidden_layers", float("inf"))
    drafts = any(value for key, value in text.items() if "nextn" in key or "mtp" in key)
    return "mtp" if MTP.search(name) or (beyond and drafts) else "text"


def layer_number(name: str) -> int | None:
    """Its place in the first list of modules that it lies in."""
    found = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
    return int(found[1]) if found else None
