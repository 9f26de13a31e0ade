"""Faults in the weights, and a loss that a budget allows."""

import math
from typing import Any

import torch

from parity_lib.faults.positions import rope_base
from parity_lib.faults.registry import fault, honest
from parity_lib.faults.site import Site, some

GROUP = 32
AMPLE = {"budget": 10.0}
"""So wide that only the checks of the logic can object."""


def _round(site: Site, bits: int) -> None:
    """As shipped formats do: each group of a row has its own scale and offset, and routers stay whole."""

    def rounded(weight: Any) -> Any:
        groups = weight.float().unflatten(-1, (-1, math.gcd(weight.shape[-1], GROUP)))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        step = (high - low).clamp(min=1e-12) / (2**bits - 1)
        return (((groups - low) / step).round() * step + low).flatten(-2).to(weight.dtype)

    for module in (module for layer in site.layers for module in layer.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim > 1 and not type(module).__name__.endswith("Router"):
                site.edit(module, name, rounded)


@fault("has 4-bit weights, and no budget was stated", kind="weights")
def four_bits(site: Site) -> None:
    _round(site, 4)


@fault("has 8-bit weights, and no budget was stated", kind="weights")
def eight_bits(site: Site) -> None:
    _round(site, 8)


@fault("has one square matrix of one layer transposed", kind="weights")
def matrix_transposed(site: Site) -> None:
    weighted = (part for part in site.one_layer(0.6).modules() if torch.is_tensor(getattr(part, "weight", None)))
    square = (part for part in weighted if part.weight.shape == part.weight.shape[:1] * 2)
    site.edit(some(square, "square matrix")[-1], "weight", lambda weight: weight.T.contiguous())


@honest("has 4-bit weights, within a budget of 10 nats", kind="budget", parameters=AMPLE)
def four_bits_within_budget(site: Site) -> None:
    _round(site, 4)


@fault("has 4-bit weights within a budget of 10 nats, and another RoPE base", kind="budget", parameters=AMPLE)
def four_bits_with_rope_base(site: Site) -> None:
    _round(site, 4)
    rope_base.change(site, rope_base.values(site.model)[0])
