"""Memory on huge pages, which numpy asks Linux for and torch does not. It streams faster, and faults far less."""

from math import prod
from typing import Any

import numpy as np
import torch

SLAB, ALIGNMENT = 2**25, 64
_unused = [np.empty(0, np.uint8)]
"""The rest of the latest slab. A slab is freed with the last tensor that was cut from it."""


def _slab(size: int) -> Any:
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


def lasting_copy(tensor: Any) -> Any:
    """One layer's weights are smaller than a huge page, so layers share slabs."""
    size = tensor.numel() * tensor.itemsize
    room = _unused[0] if size <= len(_unused[0]) else _slab(max(size, SLAB))
    _unused[0] = room[size + -size % ALIGNMENT :]
    return torch.from_numpy(room[:size]).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def new_empty(like: Any, shape: tuple[int, ...]) -> Any:
    size = prod(shape) * like.itemsize
    if size < SLAB or not like.is_cpu:
        return like.new_empty(shape)
    return torch.from_numpy(_slab(size)).view(like.dtype).view(shape)
