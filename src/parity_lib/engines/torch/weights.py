"""Read a torch model's weights as plain floats, and give the reference another model's."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from parity_lib.runtime.roles import role_of
from parity_lib.runtime.runner import WeightMismatch, WeightMismatchError, Weights

FARTHEST_MATRIX, FARTHEST_VECTOR = 0.75, 0.05
"""As shares of a tensor's norm. Quantization moves a matrix by less, and leaves norms and biases alone."""
SHIFTED_ROUNDING = 2**-8
"""A norm that a loader keeps 1 higher, in bfloat16, is off by up to this."""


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


@torch.no_grad()
def replace(model: Any, weights: Weights, names: Container[str] | None = None) -> None:
    """All of its parameters, or those with these names."""
    if weights.folder is not None:
        _load_from(model, weights.folder, names)
    if weights.rounded_to is not None:
        for name, parameter in model.named_parameters():
            if name not in weights.except_for and (names is None or name in names):
                parameter.data = parameter.data.to(getattr(torch, weights.rounded_to)).to(parameter.dtype)


def exported(folder: Path) -> dict[str, Any]:
    """The tensors of a `Weights.folder`, mapped and not yet read."""
    return {path.stem: load_file(path)["value"] for path in folder.glob("*.safetensors")}


def _load_from(model: Any, folder: Path, names: Container[str] | None) -> None:
    """Tied tensors come apart where the other model has a value for each."""
    files = {path.stem: path for path in folder.glob("*.safetensors")}
    loaded: dict[Any, Any] = {}
    altered = []
    for name, own in list(model.named_parameters(remove_duplicate=False)):
        if names is not None and name not in names:
            continue
        if name in files:
            value = load_file(files[name])["value"]
            if value.shape != own.shape:
                raise WeightMismatchError(WeightMismatch(f"its {name} has another shape"))
            farthest = FARTHEST_MATRIX if own.ndim > 1 else FARTHEST_VECTOR
            slack = 0 if own.ndim > 1 else SHIFTED_ROUNDING * own.numel() ** 0.5
            if (value - own.float()).norm() > farthest * own.float().norm() + slack:
                altered.append(name)
            loaded[own] = torch.nn.Parameter(value.to(own.dtype))
        elif role_of(name, {}) == "media":
            continue
        elif own not in loaded:
            raise WeightMismatchError(WeightMismatch(f"it has no {name}"))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, loaded[own])
    if altered:
        raise WeightMismatchError(WeightMismatch(f"its {altered[0]} is too far from the original", altered[0]))
