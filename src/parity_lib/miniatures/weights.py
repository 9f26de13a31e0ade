"""Random weights of such sizes that every tensor matters and the outputs are sharp.

A model's own initialisation leaves attention flat, the norms at 1 and the biases at 0, and most faults then hide.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parity_lib.miniatures.depth import text_layers
from parity_lib.miniatures.sizes import VOCABULARY

CLAMPS = {"swiglu_limit": r"(gate|up)_proj|\.w[13]\.", "clip_qkv": r"qkv|[qkv]_proj"}
"""A field that limits activations, and the matrices that make them."""
TOKENS = 64
EMBEDDING_SIZE, LOGIT_SPREAD = 0.7, 3.0
QUERY_GAIN = 1.5
LEAST_SAY, ROUNDS = 0.03, 8
"""A matrix grows until a change of all its values by x moves the outputs by this share of x."""
OWN_SHARE, MOST_SAY = 0.25, 0.4
"""Experts are alike but for this share, and have no more say than that. Or else a tie in a router wrecks a token."""
OUTLIERS = 1 / 1024


@torch.no_grad()
def fill(model: Any) -> None:
    """From torch's global generator."""
    config = model.config.get_text_config().to_dict()
    config |= config.get("attn_config") or {}
    centres = {name: round(float(tensor.mean())) for name, tensor in model.named_parameters() if tensor.numel()}
    embeddings = model.get_input_embeddings().weight
    tables = {module.weight.data_ptr() for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, tensor in stored(model).items():
        clamp = next((config.get(field) for field, matrices in CLAMPS.items() if re.search(matrices, name)), None)
        tensor.copy_(_random(name, tensor, clamp, tensor.data_ptr() in tables))
    ids = torch.randint(4, VOCABULARY, (1, TOKENS))

    def outputs() -> Any:
        return model(input_ids=ids, **{"use_cache": False} if config.get("use_cache") else {}).logits

    path, layers = text_layers(model)
    with _entering(layers[0]) as seen:
        outputs()
        before = _size(seen[-1])
        embeddings *= 2
        outputs()
        embeddings /= 2
    gain = _size(seen[-1]) / before
    if gain > 1.05:  # or else a norm follows the embeddings
        for table in (each for each in model.parameters() if each.data_ptr() in tables):
            table *= _step(EMBEDDING_SIZE / before)
    _sharpen(model, outputs, centres)
    _give_each_a_say(model, outputs, path)
    _sharpen(model, outputs, centres)


def from_the_config(model: Any) -> dict[str, Any]:
    """Buffers such as a table of decays. One that training sets starts with one value throughout."""
    return {name: each for name, each in model.named_buffers() if each.numel() and (each != each.flatten()[0]).any()}


def stored(model: Any) -> dict[str, Any]:
    """Each floating-point tensor that training sets, once."""
    computed = from_the_config(model)
    tensors = {tensor.data_ptr(): (name, tensor) for name, tensor in reversed(model.state_dict().items())}
    return {
        name: tensor
        for name, tensor in reversed(tensors.values())
        if tensor.is_floating_point() and name not in computed
    }


def _random(name: str, tensor: Any, clamp: Any, is_table: bool) -> Any:
    noise, leaf = torch.randn(tensor.shape), name.rpartition(".")[2]
    if is_table:
        return EMBEDDING_SIZE * noise
    if leaf == "A_log":  # with dt_bias, a state that lasts from a few tokens to hundreds
        return torch.empty(tensor.shape).uniform_(0, 2)
    if leaf == "dt_bias" or name.endswith("dt_proj.bias"):
        return torch.empty(tensor.shape).uniform_(-5, -2)
    if "sink" in leaf:
        return 2 + noise
    if "bias" in leaf:
        return 0.2 * noise
    if tensor.squeeze().ndim < 2 or "norm" in name.split(".")[-2:][0]:  # a gain keeps its centre, which may be 0 or 1
        return tensor + 0.2 * noise
    if _are_experts(name, tensor):
        noise = noise[:1].flip(-1) + OWN_SHARE * noise
    values = noise / tensor.shape[-1] ** 0.5 * (QUERY_GAIN if re.search(r"\bq(_b)?_proj|query", name) else 1)
    if isinstance(clamp, int | float):  # a few large weights take some activations past it
        values += (torch.rand(tensor.shape) < OUTLIERS) * noise.sign() * clamp / 2
    return values


def _are_experts(name: str, tensor: Any) -> bool:
    return tensor.ndim == 3 and "conv" not in name


def _size(tensor: Any) -> float:
    return float(tensor.float().square().mean().sqrt())


def _step(factor: float) -> float:
    """The nearest power of the square root of 2, so that a processor's rounding does not change a twin."""
    return 2 ** (round(2 * float(torch.tensor(factor).log2())) / 2)


@contextmanager
def _entering(module: Any) -> Iterator[list[Any]]:
    seen: list[Any] = []

    def keep(_module: Any, given: tuple[Any, ...], options: dict[str, Any]) -> None:
        seen.append((*given, *options.values())[0])

    hook = module.register_forward_pre_hook(keep, with_kwargs=True)
    try:
        yield seen
    finally:
        hook.remove()


def _sharpen(model: Any, outputs: Callable[[], Any], centres: dict[str, int]) -> None:
    """Scale the last matrix or, where that is the embeddings, the last norm."""
    order: list[str] = []
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in centres if name.endswith(".weight")}
    hooks = [each.register_forward_hook(lambda *_, name=name: order.append(name)) for name, each in owners.items()]
    spread = _size(outputs())
    for hook in hooks:
        hook.remove()
    weight = owners[order[-1]].weight
    offset = 1 - centres[order[-1]] if weight.ndim == 1 else 0
    if weight.ndim == 1:  # with gains of one sign, a tied head would only ever repeat the last token
        weight.copy_((weight + offset).abs() * (-1) ** torch.arange(len(weight)) - offset)
    for _ in range(3):  # a soft cap hides how large the logits are
        weight.copy_((weight + offset) * _step(LOGIT_SPREAD / spread) - offset)
        spread = _size(outputs())


def says(model: Any, outputs: Callable[[], Any]) -> dict[str, float]:
    """For each tensor that the outputs depend on: by what share they move if its values change by all of their size."""
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    with torch.enable_grad():
        logits = outputs()
        direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        slopes = torch.autograd.grad(
            (logits * direction).sum() / logits.detach().norm(), list(parameters.values()), allow_unused=True
        )
    pairs = zip(parameters.items(), slopes, strict=True)
    return {name: float((slope * tensor.detach()).norm()) for (name, tensor), slope in pairs if slope is not None}


def _give_each_a_say(model: Any, outputs: Callable[[], Any], path: str) -> None:
    """A config's small multipliers are there for trained weights that are large."""
    for _ in range(ROUNDS):
        factors = {}
        for name, say in says(model, outputs).items():
            tensor = model.get_parameter(name)
            is_matrix = tensor.ndim == 2 and min(tensor.shape) > 16 and name.endswith("weight")
            if name.startswith(path) and is_matrix and 0 < say < LEAST_SAY:
                factors[name] = 2.0
            elif _are_experts(name, tensor) and say > MOST_SAY:
                factors[name] = 0.5**0.5
        if not factors:
            return
        for name, factor in factors.items():
            model.get_parameter(name).mul_(factor)
