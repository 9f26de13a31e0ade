"""What fits in memory, worked out from a checkpoint's headers before any weights load."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.settings import Settings
from parity_lib.runtime.checkpoint import TORCH, WEIGHT_FILES, Checkpoint
from parity_lib.runtime.roles import layer_number
from parity_lib.runtime.runner import Load

LIBRARIES = 1.5e9
"""What a run's processes hold beside weights, on short cases."""
SHARE_OF_FREE = 0.8
ALWAYS_FITS = 1.2e9
"""Weights this small are held whole by default, however busy the machine is."""
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
WEIGHTS_IN = {"U32": 8, "I32": 8, "U8": 2}
"""A packed integer is taken to hold weights of 4 bits."""
LOADING = 1.25
"""A tensor that is converted as it loads is held twice for a while."""
MANY_LOGITS, KEPT_LOGITS = 2**28, 2**25
"""Of a forward pass with more logits than the first, about the second are kept whole."""


def _sizes(checkpoint: Checkpoint) -> dict[str, int]:
    return {
        name: math.prod(shape) * WEIGHTS_IN.get(stored, 1) for name, (stored, shape) in checkpoint.tensors().items()
    }


def parameters(checkpoint: Checkpoint) -> int:
    return sum(_sizes(checkpoint).values()) or sum(path.stat().st_size for path in checkpoint.files(WEIGHT_FILES)) // 2


def _largest_layer(checkpoint: Checkpoint) -> int:
    layers = Counter[str | int]()
    for name, size in _sizes(checkpoint).items():
        layers[name if (layer := layer_number(name)) is None else layer] += size
    return max(layers.values(), default=0)


def weight_bytes(request: Load) -> float:
    """The most that it holds at once."""
    each = 8 if request.reordering == "float64" else 4 if request.dtype == "float32" else 2
    return LOADING * each * (_largest_layer if request.streamed else parameters)(request.checkpoint)


def needs(*requests: Load) -> float:
    return LIBRARIES + sum(map(weight_bytes, requests))


def free() -> float:
    found = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
        found = min(found, int(CGROUP_LIMIT.read_text()))
    return found


def allowance(settings: Settings) -> float:
    """In bytes, for all of a run's processes together."""
    if settings.memory_gb is not None:
        return settings.memory_gb * 1e9
    return max(SHARE_OF_FREE * free(), LIBRARIES + LOADING * ALWAYS_FITS)


def shortage(settings: Settings, *requests: Load) -> str | None:
    """Why these models cannot all be held whole at once."""
    whole = needs(*(replace(request, streamed=False) for request in requests))
    if whole <= allowance(settings):
        return None
    limit = "memory_gb" if settings.memory_gb else "is free"
    return f"that needs about {whole / 1e9:.1f} GB, which is more than {limit}"


def can_stream(request: Load) -> bool:
    checkpoint, engine = request.checkpoint, request.engine
    plain = engine.kind == TORCH.kind and "compile" not in engine.options and not checkpoint.has_adapter
    return plain and bool(checkpoint.tensors())


def fitted(request: Load, settings: Settings) -> Load:
    """Streamed, if it does not fit whole and can be."""
    return replace(request, streamed=bool(shortage(settings, request)) and can_stream(request))


def stride(inputs: Inputs) -> int:
    """One in how many rows of the forward pass are kept whole. It is odd, so that it meets every place in a tile."""
    logits = inputs.vocab_size * sum(len(inputs.positions(inputs.span(case))) for case in range(len(inputs.cases)))
    return 1 if logits <= MANY_LOGITS else math.ceil(logits / KEPT_LOGITS) | 1
