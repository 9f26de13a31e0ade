"""An mlx-lm model's weights as transformers names and lays them out.

mlx-lm's `sanitize` renames, stacks, transposes and shifts a checkpoint's tensors, in its own way for each model. Here
it is given tensors whose values are their own places, and its output shows how to undo that.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from parity_lib.common.arrays import Array, to_float32
from parity_lib.runtime.roles import layer_number, role_of
from parity_lib.runtime.weights.lazy import Readers, read_together

Tensors = dict[str, Any]
Sanitize = Callable[[Tensors], Tensors]


def as_transformers(names: Collection[str], read: Callable[[str], Any], sanitize: Sanitize, like: Any) -> Readers:
    """`read` gives each of the tensors that have these names. `like` is transformers' model, with no weights."""
    config = like.config.to_dict()
    wanted = {name: each for name, each in like.state_dict().items() if role_of(name, config) == "text"}
    stored = revert_weight_conversion(like, wanted)
    blank = {key: mx.zeros(tuple(each.shape)) for key, each in stored.items()}  # lazy, and so in no memory
    if any(each.ndim == 3 and f"{name}.weight" in names for name, each in sanitize(dict(blank)).items()):
        sanitize = partial(_as_if_packed, sanitize)
    from_blank = sanitize(dict(blank))
    keys, own_names = ({id(each): name for name, each in tensors.items()} for tensors in (stored, from_blank))
    others = {name for name in from_blank if name in names}

    def convert(tensors: Tensors, sources: list[str]) -> Tensors:
        places, size = _numbered(tensors)
        numbers = {
            key: mx.array(each.contiguous().numpy()) for key, each in revert_weight_conversion(like, places).items()
        }
        moved, found = sanitize(blank | numbers), np.full(size, np.nan, np.float32)
        for own in sources:
            _put_back(found, moved[own], from_blank[own], read(own))
        gathered = ((name, found[each.numpy()]) for name, each in places.items())
        return {name: each for name, each in gathered if not np.isnan(each).any()}

    readers: Readers = {}
    layers: dict[int | None, Tensors] = defaultdict(dict)
    for name, tensor in wanted.items():
        if id(tensor) in keys and (own := own_names.get(id(blank[keys[id(tensor)]]))) in others:
            others.remove(own)
            readers[name] = partial(read, own)
        elif name not in like.all_tied_weights_keys:
            layers[layer_number(name)][name] = tensor
    for layer, tensors in layers.items():
        if sources := [own for own in others if layer_number(own) == layer]:
            readers |= read_together(tensors, partial(convert, tensors, sources))
    return readers


def _as_if_packed(sanitize: Sanitize, tensors: Tensors) -> Tensors:
    """For one that knows stacked experts only in MXFP4. It moves their scales as it does their values."""
    stacked = {name for name, each in tensors.items() if each.ndim == 3 and name.endswith("_proj")}
    given = {f"{name}_scales": tensors[name].swapaxes(1, 2) for name in stacked}
    found = sanitize(given | {name: each for name, each in tensors.items() if name not in stacked})
    return {name.replace(".scales", ".weight"): each for name, each in found.items()}


def _numbered(tensors: Tensors) -> tuple[Tensors, int]:
    """Each value's own number, from 1. The small tensors come first, since adding 1.0 to one turns it into float32."""
    places, start = {}, 1
    for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].numel()):
        places[name] = torch.arange(start, start + tensor.numel(), dtype=torch.int64).view(tensor.shape)
        start += tensor.numel()
    return places, start


def _put_back(found: Array, moved: Any, from_zeros: Any, value: Any) -> None:
    shift = to_float32(from_zeros) if moved.ndim == 1 else 0
    places = np.array(moved) - shift
    if places.shape == value.shape and np.all((places % 1 == 0) & (places >= 0) & (places < len(found))):
        found[places.astype(np.int64, copy=False)] = to_float32(value) - shift
