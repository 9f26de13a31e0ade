"""Measure what a small module does, on an input where a wrong constant must show. Each gives None for another kind."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from parity_lib.common.arrays import Array, to_float32
from parity_lib.techniques.blocks.activations import floats, is_float

SMALL = 2.0**-9
"""The size of the input that shows an epsilon. Its square is still well inside the range of float16."""
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_pytorch_tanh": lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": lambda x: x * special.expit(1.702 * x),
    "silu": lambda x: x * special.expit(x),
    "relu": lambda x: x.clip(min=0),
}
ACTIVATIONS_ALIKE = 2e-5
"""The two forms of GELU are 5e-4 apart."""
LOWEST_FREQUENCY = 1e-12


def _as(like: Any, values: Array, widened: bool = False) -> Any:
    """In the library, on the device and, unless it is `widened` to float32, in the dtype of another tensor."""
    if hasattr(like, "new_tensor"):
        return (like.float() if widened else like).new_tensor(values)
    array = like.__array_namespace__().array(values.astype(np.float32))
    return array if widened else array.astype(like.dtype)


def _one_tensor(given: list[Any]) -> Any:
    tensors = [each for each in given if hasattr(each, "shape")]
    return tensors[0] if len(tensors) == 1 and is_float(tensors[0]) else None


def epsilon(module: Any, given: list[Any]) -> float | None:
    """A norm multiplies an input of the size s by 1 / sqrt(s**2 + epsilon). Its bias is the same for both signs.

    One that first adds a residual is given 0 for that.
    """
    if not 0 < len(tensors := floats(given)) <= 2:
        return None
    like = tensors[0]
    x = np.resize([1.0, -1.0], tuple(like.shape)) * np.random.default_rng(0).uniform(0.5, 1.5, tuple(like.shape))
    x /= np.sqrt(np.square(x).mean(axis=-1, keepdims=True))

    def normalised(size: float) -> Array:
        return to_float32(floats(module(_as(like, size * x), *(_as(each, 0 * x) for each in tensors[1:])))[0])

    def response(size: float) -> Array:
        return normalised(size).astype(float) - normalised(-size)

    if not np.linalg.norm(response(2) - (large := response(1))) < 0.05 * np.linalg.norm(large):
        return None
    gain = float((response(SMALL) * large).sum() / np.square(large).sum())
    return max(SMALL**2 * (gain**-2 - 1), 0.0) if gain > 0 else None


def activation(module: Any, given: list[Any]) -> str | None:
    if (like := _one_tensor(given)) is None:
        return None
    x = np.linspace(-5, 5, math.prod(like.shape)).reshape(tuple(like.shape))
    y = to_float32(module(_as(like, x, widened=True)))
    return next((name for name, known in ACTIVATIONS.items() if np.abs(known(x) - y).max() < ACTIVATIONS_ALIKE), None)


def frequencies_of_tables(module: Any, given: list[Any]) -> tuple[float, ...] | None:
    """For a module that gives cosines and sines for positions, as transformers' does."""
    if len(given) < 2 or not is_float(given[0]) or "int" not in str(getattr(given[1], "dtype", "")):
        return None
    positions = _as(given[1], np.broadcast_to(np.arange(2), (*given[1].shape[:-1], 2)).copy())
    tables = floats(module(_as(given[0], to_float32(given[0]), widened=True), positions, *given[2:]))
    cos, sin = (to_float32(each).reshape(-1, 2, each.shape[-1])[0].astype(float) for each in tables)
    turned = (cos[1] + 1j * sin[1]) / (cos[0] + 1j * sin[0])
    return _frequencies(np.angle(turned)) if np.allclose(np.abs(turned), 1, atol=0.02) else None


def frequencies_of_rotation(module: Any, given: list[Any]) -> tuple[float, ...] | None:
    """For one that rotates `[batch, heads, tokens, width]`, as mlx-lm's does. Each head is given one unit vector."""
    if (like := _one_tensor(given)) is None or len(like.shape) != 4:
        return None
    units = np.repeat(np.eye(like.shape[-1])[None, :, None], 2, axis=2)
    first, second = to_float32(module(_as(like, units, widened=True)))[0].astype(float).transpose(1, 0, 2)
    along, across = np.diag(second), np.linalg.norm(second - np.diag(np.diag(second)), axis=1)
    rotates = np.allclose(first, np.diag(np.diag(first))) and np.allclose(np.hypot(along, across), np.diag(first), 0.02)
    return _frequencies(np.arctan2(across, along)) if rotates else None


def _frequencies(angles: Array) -> tuple[float, ...] | None:
    return tuple(np.unique(np.abs(angles[np.abs(angles) > LOWEST_FREQUENCY])).tolist()) or None
