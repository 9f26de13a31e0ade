"""Read a torch model's weights as plain floats, and give the reference another model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity_lib.engines.base import ForeignWeightsError, Weights

FARTHEST = 0.75
"""Quantization moves a tensor by less than this share of its norm. Further means another layout or scaling."""


def is_quantized(model: Any) -> bool:
    packed = any(hasattr(module, "_packed_params") for module in model.modules())
    return packed or any(not _is_plain(parameter) for parameter in model.parameters())


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1


@torch.no_grad()
def dequantized(model: Any) -> Iterator[tuple[str, Any]]:
    """Every tensor by name. A linear layer with packed weights shows them by what it does to the identity matrix."""
    like = next((parameter for parameter in model.parameters() if _is_plain(parameter)), torch.zeros(1))
    for path, module in model.named_modules(remove_duplicate=False):
        tensors = dict(module.named_parameters(recurse=False))
        if hasattr(module, "in_features") and not _is_plain(tensors.get("weight")):
            identity = torch.eye(module.in_features + 1, module.in_features, dtype=like.dtype, device=like.device)
            outputs = module(identity).float()
            tensors = {"weight": (outputs[:-1] - outputs[-1]).T, "bias": outputs[-1]}
        for name, tensor in tensors.items():
            if _is_plain(tensor):
                yield f"{path}.{name}".replace("_orig_mod.", ""), tensor


@torch.no_grad()
def replace(model: Any, weights: Weights, has_own: bool) -> None:
    if weights.folder is not None:
        _load_from(model, weights.folder, has_own)
    if weights.rounded_to is not None:
        for name, parameter in model.named_parameters():
            if name not in weights.except_for:
                parameter.data = parameter.data.to(getattr(torch, weights.rounded_to)).to(parameter.dtype)


def _load_from(model: Any, folder: Path, has_own: bool) -> None:
    """Tied tensors come apart where the other model has a value for each."""
    files = {path.stem: path for path in folder.glob("*.npy")}
    loaded: dict[Any, Any] = {}
    for name, own in list(model.named_parameters(remove_duplicate=False)):
        if name in files:
            value = torch.from_numpy(np.load(files[name]))
            if value.shape != own.shape:
                raise ForeignWeightsError(f"its {name} has another shape")
            if has_own and (value - own.float()).norm() > FARTHEST * own.float().norm():
                raise ForeignWeightsError(f"its {name} is further from the original than quantization takes a tensor")
            loaded[own] = torch.nn.Parameter(value.to(own.dtype))
        elif own not in loaded:
            raise ForeignWeightsError(f"it has no {name}")
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, loaded[own])
