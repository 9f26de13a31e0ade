"""16-bit products at the speed of float32, on a processor that has no instructions for them."""

from functools import partial
from typing import Any

import torch

from parity_lib.runtime.runner import ANY_ORDER

FEWEST_ROWS, FEWEST_WEIGHTS = 6, 2**16
"""With fewer, widening the matrix costs more than it saves."""


def widen_products(model: Any) -> None:
    """torch sums a 16-bit product in float32 and rounds it once. Under `ANY_ORDER` this does so too, but faster."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.numel() >= FEWEST_WEIGHTS and _is_emulated(module.weight):
            module.forward = partial(_widened, module)


def _is_emulated(weight: Any) -> bool:
    native = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if weight.device.type != "cpu" or weight.dtype not in native:
        return False
    return torch.backends.mkldnn.is_available() and not getattr(torch.ops.mkldnn, native[weight.dtype])()


def _widened(module: Any, values: Any) -> Any:
    if not ANY_ORDER.get() or values.numel() < FEWEST_ROWS * values.shape[-1]:
        return torch.nn.functional.linear(values, module.weight, module.bias)
    output = values.new_empty((*values.shape[:-1], module.out_features))
    wide, step = values.float(), max(2**20 // module.in_features, 1)  # so that the widened part stays in the cache
    for part in (slice(start, start + step) for start in range(0, module.out_features, step)):
        bias = None if module.bias is None else module.bias[part].float()
        output[..., part] = torch.nn.functional.linear(wide, module.weight[part].float(), bias)
    return output
