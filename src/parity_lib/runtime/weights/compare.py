"""Set the tensors of two checkpoints side by side: which are missing, extra or changed, and how."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from parity_lib.common.progress import track
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.roles import WRAPPERS, role_of
from parity_lib.runtime.tensor_files import Stored, import_gguf, read_tensors
from parity_lib.runtime.weights.diffs import LOSSLESS, TensorDiff
from parity_lib.runtime.weights.values import checksum, compare_values

COMPANION = re.compile(r"\.(scales|biases|qzeros|g_idx|(weight|input|global)_(scale\w*|zero_point|shape))$")
"""What a quantized tensor needs beside it."""
PACKED = re.compile(r"\.(qweight|weight_packed)$")
HEADS = ("lm_head.weight", "output.weight")
EMBEDDINGS = re.compile(r"(embed_tokens|wte|token_embd|word_embeddings)\.weight$")


def compare_tensors(source: Checkpoint, other: Path) -> list[TensorDiff]:
    """An entry for each tensor of the source, and then for each extra one. `other` is a folder or a GGUF file."""
    ours, theirs = read_tensors(source.folder), read_tensors(other)
    partners = _partners(source, ours, theirs, other.is_file())

    def entry(name: str, own: Stored | None, partner: Stored | None, **found: Any) -> TensorDiff:
        formats, either = (own.format if own else None, partner.format if partner else None), own or partner
        assert either is not None
        found |= {"size": either.size, "dimensions": len(either.shape), "formats": formats}
        return TensorDiff(name=name, role=role_of(name, source.config), **found)

    fates = []
    for name in track(sorted(ours), "comparing tensors"):
        if name in partners:
            partner = theirs[partners[name]]
            fates.append(entry(name, ours[name], partner, **compare_values(ours[name], partner, other.is_file())))
        elif _is_tied(name, ours[name], ours):
            fates.append(
                entry(name, ours[name], None, fate="tied", detail="is left to the embeddings, which it equals")
            )
        else:
            fates.append(entry(name, ours[name], None, fate="missing", detail="is missing"))
    for name in sorted(theirs.keys() - partners.values()):
        if COMPANION.search(name) and _accompanies(name, theirs):
            continue
        tied = _is_tied(name, theirs[name], ours)
        detail = "is a copy of the embeddings" if tied else "is not in the source"
        fates.append(entry(name, None, theirs[name], fate="tied" if tied else "extra", detail=detail))
    groups = defaultdict(list)
    for fate in fates:
        layer = re.search(r"\.(\d+)\.", fate.name) if fate.role == "text" else None
        groups[fate.role, layer and layer[1]].append(fate)
    for group in groups.values():
        _regroup(group, ours, theirs)
        if other.is_file():  # its converter may also give a vector another form, which the outputs then judge
            vectors = [
                each for each in group if max((ours.get(each.name) or theirs[each.name]).shape, default=1) == each.size
            ]
            _regroup(vectors, ours, theirs, reformed=True)
            _regroup(group, ours, theirs)
    return fates


def _partners(source: Checkpoint, ours: dict[str, Stored], theirs: dict[str, Stored], gguf: bool) -> dict[str, str]:
    """The other side's name for each tensor that both have. Converters add and drop the prefixes of wrappers."""
    partners = {name: name for name in ours if name in theirs}
    free = {PACKED.sub(".weight", WRAPPERS.sub("", name)): name for name in theirs if name not in partners}
    maps = _gguf_names(source) if gguf else []
    for name in sorted(ours.keys() - partners.keys()):
        bare = WRAPPERS.sub("", name)
        spellings = (name, f"model.{bare}", f"transformer.{bare}", bare)
        names = [bare, *(each.get_name(spelt, (".weight", ".bias")) for each in maps for spelt in spellings)]
        if found := next((candidate for candidate in names if candidate in free), None):
            partners[name] = free.pop(found)
    return partners


def _gguf_names(source: Checkpoint) -> list[Any]:
    """The converter's tables, that of the model's own architecture first. The others cover a family that it renames."""
    gguf, text = import_gguf(), source.config.get("text_config", source.config)
    own = re.sub(r"_|text$", "", str(text.get("model_type")))
    layers = text.get("num_hidden_layers") or text.get("n_layer") or 0
    named = {name.replace("_", "").replace("-", ""): kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    return [gguf.get_tensor_name_map(named[name], layers) for name in (own, "llama") if name in named]


def _accompanies(name: str, tensors: dict[str, Stored]) -> bool:
    owner = name.rpartition(".")[0]
    owned = (tensors.get(f"{owner}.{part}") for part in ("weight", "qweight", "weight_packed"))
    return any(tensor is not None and not tensor.readable for tensor in owned)


def _is_tied(name: str, head: Stored, source: dict[str, Stored]) -> bool:
    if WRAPPERS.sub("", name) not in HEADS:
        return False
    embeddings = (tensor for other, tensor in source.items() if EMBEDDINGS.search(other))
    return any(compare_values(tensor, head)["fate"] in (*LOSSLESS, "rounded", "quantized") for tensor in embeddings)


def _regroup(
    fates: list[TensorDiff], ours: dict[str, Stored], theirs: dict[str, Stored], reformed: bool = False
) -> None:
    """Converters rename, fuse and stack tensors. Then the extra ones hold just the values of the missing ones."""
    missing, extra = ([each for each in fates if each.fate == fate] for fate in ("missing", "extra"))
    if not missing or not extra:
        return
    before, after = [ours[each.name] for each in missing], [theirs[each.name] for each in extra]
    plain = all(tensor.readable and tensor.unpack is None for tensor in before + after)
    same_size = sum(tensor.size for tensor in before) == sum(tensor.size for tensor in after)
    found: dict[str, Any] = {}
    if plain and same_size:
        total = checksum(after)
        to = next((to for to in ("float32", "float16", "bfloat16") if checksum(before, to) == total), None)
        if to is not None:
            detail = "is under another name or grouping" + (f", rounded to {to}" if to != "float32" else "")
            found = {"fate": "rearranged" if to == "float32" else "rounded", "detail": detail}
    packed = not all(tensor.readable for tensor in after)
    if not found and (packed or (same_size and (reformed or not plain))):
        found = {"fate": "unmatched", "detail": "is under a name and in a form that could not be compared"}
    for each in missing + extra if found else []:
        each.fate, each.detail = found["fate"], found["detail"]
