"""Faster products on a CPU, for work that needs no particular order of summing."""

from functools import partial
from typing import Any

import torch

from parity_lib.runtime.runner import ANY_ORDER

FEWEST_ROWS, FEWEST_WEIGHTS = 6, 2**16
"""With fewer, widening the matrix or changing libraries costs more than it saves."""


def speed_up_products(model: Any) -> None:
    """They are torch's own, except under `ANY_ORDER`."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.numel() >= FEWEST_WEIGHTS and _is_slow(module.weight):
            module.forward = partial(_product, module)


def _is_slow(weight: Any) -> bool:
    """torch emulates 16 bits where a processor lacks them, and its float32 has half of oneDNN's speed on AMD's."""
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    native = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if weight.dtype in native:
        return not getattr(torch.ops.mkldnn, native[weight.dtype])()
    return weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _product(module: Any, values: Any) -> Any:
    if ANY_ORDER.get() and values.dtype == torch.float32 and values.numel():
        return torch.nn.functional.linear(values.to_mkldnn(), module.weight, module.bias).to_dense()
    if ANY_ORDER.get() and values.numel() >= FEWEST_ROWS * values.shape[-1]:
        return _widened(module, values)
    return torch.nn.functional.linear(values, module.weight, module.bias)


def _widened(module: Any, values: Any) -> Any:
    """Like torch, it sums in float32 and rounds once."""
    output = values.new_empty((*values.shape[:-1], module.out_features))
    wide, step = values.float(), max(2**20 // module.in_features, 1)  # so that the widened part stays in the cache
    for part in (slice(start, start + step) for start in range(0, module.out_features, step)):
        bias = None if module.bias is None else module.bias[part].float()
        output[..., part] = torch.nn.functional.linear(wide, module.weight[part].float(), bias)
    return output
