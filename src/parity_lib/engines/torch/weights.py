"""Read a torch model's weights as plain floats."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel


def is_quantized(model: Any) -> bool:
    packed = any(hasattr(module, "_packed_params") for module in model.modules())
    return packed or any(not _is_plain(parameter) for parameter in model.parameters())


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1


@torch.no_grad()
def dequantized(model: Any, shapes: dict[str, list[int]]) -> Iterator[tuple[str, Any]]:
    """Every tensor by name. Where the checkpoint has a matrix and the layer hides it, the layer is probed for it."""
    model = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    like = next((parameter for parameter in model.parameters() if _is_plain(parameter)), torch.zeros(1))
    for path, module in model.named_modules(remove_duplicate=False):
        path = path.replace("._orig_mod", "")
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        tensors = {name: own[name] for name in own if _is_plain(own[name])}
        shape = shapes.get(f"{path}.weight", [])
        if "weight" not in tensors and (hasattr(module, "in_features") or len(shape) == 2):
            tensors = _probe(module, shape, like)
        yield from ((f"{path}.{name}", tensor) for name, tensor in tensors.items())


def _probe(module: Any, shape: list[int], like: Any) -> dict[str, Any]:
    """A linear layer shows its matrix on the identity, and its bias on zero; an embedding, on every token."""
    width = getattr(module, "in_features", None) or shape[1]
    try:
        outputs = module(torch.eye(width + 1, width, dtype=like.dtype, device=like.device)).float()
    except (IndexError, RuntimeError):  # how torch refuses floats as indices
        return {"weight": module(torch.arange(shape[0], device=like.device))} if shape else {}
    return {"weight": (outputs[:-1] - outputs[-1]).T, "bias": outputs[-1]}
