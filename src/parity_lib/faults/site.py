"""Find the parts of any transformers model, and change them in a way that can be undone."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from parity_lib.engines.torch.model import layer_stack, load_model
from parity_lib.faults.errors import NotApplicableError
from parity_lib.runtime.checkpoint import TORCH, find_checkpoint
from parity_lib.runtime.runner import Load

Part = TypeVar("Part")
PLANTED = "parity_planted"


def stock(model: str, dtype: Any) -> Any:
    """The checkpoint as the reference loads it, on the CPU."""
    return load_model(Load(TORCH, find_checkpoint(model), dtype))


def some(parts: Iterable[Part], what: str) -> list[Part]:
    if found := list(parts):
        return found
    raise NotApplicableError(f"the model has no {what}")


def code_of(module: Any) -> Any:
    """Its class's `forward`, under any decorators."""
    return inspect.unwrap(type(module).forward)


def uses(module: Any, name: str) -> bool:
    return name in code_of(module).__code__.co_names


@dataclass(frozen=True)
class Attention:
    """The arguments of one call of attention. Tensors are `[batch, heads, tokens, width]`."""

    module: Any
    query: Any
    key: Any
    value: Any
    mask: Any
    options: dict[str, Any]

    def but(self, **changes: Any) -> "Attention":
        return replace(self, **changes)

    @property
    def causal(self) -> bool:
        return bool(getattr(self.module, "is_causal", True))

    @property
    def distance(self) -> Any:
        """`[queries, keys]`: how far each key lies behind each query."""
        keys = torch.arange(self.key.shape[2], device=self.key.device)
        return keys[-self.query.shape[2] :, None] - keys

    @property
    def seen(self) -> Any:
        """The mask as booleans, `[batch or 1, 1, queries, keys]`, also where transformers leaves it implied."""
        if self.mask is None:
            return ((self.distance >= 0) | (not self.causal))[None, None]
        return self.mask if self.mask.dtype == torch.bool else self.mask > torch.finfo(self.mask.dtype).min / 2

    def seeing(self, seen: Any) -> "Attention":
        """With this mask, in the form that both eager attention and SDPA take."""
        blocked = torch.zeros(seen.shape, dtype=self.query.dtype, device=seen.device)
        return self.but(mask=blocked.masked_fill(~seen, torch.finfo(self.query.dtype).min))


class _Diverted:
    """The config of one attention module. The model keeps its own, and so builds the masks that it did before."""

    _attn_implementation = PLANTED

    def __init__(self, inner: Any, change: Callable[[Attention], Attention]) -> None:
        self.inner, self.change = inner, change

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
    call, config = Attention(module, query, key, value, attention_mask, options), module.config
    while isinstance(config, _Diverted):
        call, config = config.change(call), config.inner
    eager = code_of(module).__globals__.get("eager_attention_forward")
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
    return attend(module, call.query, call.key, call.value, call.mask, **call.options)


AttentionInterface.register(PLANTED, _attend)


class Site:
    """A model, or one layer of it. Whatever is changed through these methods, `undo` puts back."""

    def __init__(self, model: Any, layer: int | None = None) -> None:
        self.model, self.layer = model, layer
        self.undoing = ExitStack()
        self.undo = self.undoing.close

    @property
    def config(self) -> Any:
        configs = (module.config for module in self.model.modules() if hasattr(module, "config"))
        return some(configs, "config")[0].get_text_config()

    @property
    def layers(self) -> list[Any]:
        stack = some(layer_stack(self.model)[1], "stack of layers")
        return stack if self.layer is None else some(stack[self.layer :][:1], f"layer {self.layer}")

    def one_layer(self, share: float) -> Any:
        """For a fault that lives in one place: the chosen layer, or else the one this far up the stack."""
        return self.layers[int(len(self.layers) * share)]

    def modules(self, test: Callable[[Any], Any], what: str) -> list[Any]:
        root = self.model if self.layer is None else self.layers[0]
        return some(filter(test, root.modules()), what)

    @property
    def attentions(self) -> list[Any]:
        return self.modules(lambda module: uses(module, "ALL_ATTENTION_FUNCTIONS"), "attention that can be changed")

    @property
    def norms(self) -> list[Any]:
        return self.modules(lambda module: "Norm" in type(module).__name__, "norm")

    @property
    def rotaries(self) -> list[Any]:
        found = (module for module in self.model.modules() if type(module).__name__.endswith("RotaryEmbedding"))
        return some((module for module in found if hasattr(module, "config")), "RoPE")

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner) or not inspect.isfunction(getattr(type(owner), name, None)):
            self.undoing.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.undoing.callback(delattr, owner, name)
        setattr(owner, name, value)

    def edit(self, module: Any, name: str, change: Callable[[Any], Any]) -> None:
        """Give a module a changed copy of one of its tensors."""
        changed = change((own := getattr(module, name)).clone())
        self.set(module, name, torch.nn.Parameter(changed, False) if isinstance(own, torch.nn.Parameter) else changed)

    def before(self, module: Any, change: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        """`change(arguments, options)` returns the pair that the module gets instead, or None."""
        hook = module.register_forward_pre_hook(lambda _, given, options: change(given, options), with_kwargs=True)
        self.undoing.callback(hook.remove)

    def after(self, module: Any, change: Callable[[Any], Any]) -> None:
        """`change(output)` returns what the module gives instead. Of a tuple, it sees the first."""

        def changed(_module: Any, _given: Any, output: Any) -> Any:
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        self.undoing.callback(module.register_forward_hook(changed).remove)

    def attend(self, change: Callable[[Attention], Attention], modules: Iterable[Any] = ()) -> None:
        """Change the arguments of attention, after RoPE and the cache."""
        for module in modules or self.attentions:
            self.set(module, "config", _Diverted(module.config, change))

    def rotate(self, change: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
        """`change(rotary, forward)` returns another `forward(x, position_ids, ...)` for the module that makes RoPE."""
        for rotary in self.rotaries:
            wrong = change(rotary, rotary.forward)
            self.set(rotary, "forward", wrong if self.layer is None else self._for_one_layer(rotary.forward, wrong))

    def _for_one_layer(self, right: Callable[..., Any], wrong: Callable[..., Any]) -> Callable[..., Any]:
        """The layers share their cosines and sines, so the right pair carries the wrong one along to this layer."""

        class Tables(tuple[Any, ...]):
            instead: Any

        def both(*given: Any, **options: Any) -> Any:
            tables = Tables(right(*given, **options))
            tables.instead = wrong(*given, **options)
            return tables

        def swap(value: Any) -> Any:
            return value.instead if isinstance(value, Tables) else value

        self.before(
            self.layers[0],
            lambda given, options: (tuple(map(swap, given)), {name: swap(value) for name, value in options.items()}),
        )
        return both
