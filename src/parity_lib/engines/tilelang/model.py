"""A transformers model whose arithmetic runs as parity's TileLang kernels."""

import torch

from parity_lib.engines.tilelang.kernels.linear import linear, pack
from parity_lib.engines.tilelang.kernels.modules import accelerate
from parity_lib.engines.tilelang.kernels.numerics import stored_as
from parity_lib.engines.torch import model as torch_engine
from parity_lib.runtime.runner import Load, Runner


def load(request: Load) -> Runner:
    stored_as(getattr(torch, request.dtype))
    device = pick_device(request.device)
    return torch_engine.adopt(accelerate(torch_engine.load_model(request).to(device)))


def pick_device(name: str) -> str:
    return _devices()[0] if name == "auto" else torch_engine.pick_device(name)


def _devices() -> list[str]:
    return (["cuda"] if torch.cuda.is_available() else []) + ["cpu"]


def working_devices() -> list[str]:
    ones = (torch.ones(1, 2, device=name) for name in _devices())
    return [one.device.type for one in ones if linear(one, pack(one)).item() == 2]
