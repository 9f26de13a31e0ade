"""Pack stacked experts in MXFP4. Ports of a model that is published so often read nothing else."""

from typing import Any

import torch

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""Of the 4-bit codes 0 to 7. The fourth bit is the sign."""
EXPONENT_BIAS = 127


def with_packed_experts(tensors: dict[str, Any]) -> dict[str, Any]:
    tensors = dict(tensors)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3 and ".experts." in name]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _packed(tensors.pop(name).float().mT)
    return tensors


def _packed(matrices: Any) -> tuple[Any, Any]:
    """`[experts, outputs, inputs]`. Each block of inputs shares a power of 2, and a byte's low half comes first."""
    blocks = matrices.unflatten(-1, (-1, BLOCK))
    exponents = (blocks.abs().amax(-1) / MAGNITUDES[-1]).log2().ceil()
    scaled = blocks / 2 ** exponents[..., None]
    codes = (scaled.abs()[..., None] - torch.tensor(MAGNITUDES)).abs().argmin(-1) + 8 * (scaled < 0)
    pairs = codes[..., 0::2] + 16 * codes[..., 1::2]
    return pairs.to(torch.uint8).contiguous(), (exponents + EXPONENT_BIAS).to(torch.uint8).contiguous()
