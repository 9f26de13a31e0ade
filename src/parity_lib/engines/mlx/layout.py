"""An mlx-lm model's weights as transformers names and lays them out.

mlx-lm's `sanitize` renames, stacks, transposes and shifts a checkpoint's tensors, in its own way for each model. Here
it is given tensors whose values are their own places, and its output shows how to undo that.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from parity_lib.common.arrays import Array, to_float32
from parity_lib.engines.torch.model import skeleton
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.roles import role_of

Tensors = dict[str, Any]


def as_transformers(
    values: Mapping[str, Callable[[], Any]], sanitize: Callable[[Tensors], Tensors], checkpoint: Checkpoint
) -> Iterator[tuple[str, Any]]:
    """`values` reads each of the model's tensors. One that they do not wholly make up is left out."""
    model = skeleton(checkpoint)
    wanted = {name: each for name, each in model.state_dict().items() if role_of(name, checkpoint.config) == "text"}
    as_stored = partial(revert_weight_conversion, model)
    stored = as_stored(wanted)
    blank = {key: mx.zeros(tuple(each.shape)) for key, each in stored.items()}  # lazy, and so in no memory
    from_blank = sanitize(dict(blank))

    keys, own_names = ({id(each): name for name, each in tensors.items()} for tensors in (stored, from_blank))
    others = {name for name in from_blank if name in values}
    layers: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in wanted.items():
        if id(tensor) in keys and (own := own_names.get(id(blank[keys[id(tensor)]]))) in others:
            others.remove(own)
            yield name, values[own]()
        else:
            layers[_layer(name)][name] = tensor

    for layer, tensors in layers.items():
        if sources := [own for own in others if _layer(own) == layer]:
            places, size = _numbered(tensors)
            moved = sanitize(
                blank | {key: mx.array(each.contiguous().numpy()) for key, each in as_stored(places).items()}
            )
            found = np.full(size, np.nan, np.float32)
            for own in sources:
                _put_back(found, moved[own], from_blank[own], values[own]())
            gathered = ((name, found[each.numpy()]) for name, each in places.items())
            yield from ((name, each) for name, each in gathered if not np.isnan(each).any())


def _layer(name: str) -> str:
    found = re.search(r"\.\d+\.", name)
    return found[0] if found else ""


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
