"""A model that holds one layer's weights at a time. Many cases walk through the layers together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from greenlet import getcurrent, greenlet
from transformers import modeling_utils
from transformers.core_model_loading import (
    convert_and_load_state_dict_in_model,
)

from parity_lib.common.errors import ParityError
from parity_lib.engines.torch.conversions import targets
from parity_lib.engines.torch.replacement import Replacement, on_one_thread

CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


class Stream:
    """transformers' own loader fills each layer just before it runs, so its conversions apply as they always do.

    A layer that is not held has NaN for weights, in no memory, so a use that this class did not see will show.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.sources: dict[str, dict[str, Any]] = defaultdict(dict)
        """For each layer, the checkpoint's tensors, which are not read yet."""
        self.layer_of: dict[str, str] = {}
        """For each parameter that is streamed."""
        self.absent: dict[str, Any] = {}
        """What stands in for it."""
        self.held: str | None = None
        self.filled: list[str] = []
        self.waiting: dict[str, list[greenlet]] | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Around `from_pretrained`, which then reads only the tensors that lie outside the layers."""
        with patch.object(modeling_utils, convert_and_load_state_dict_in_model.__name__, self._defer):
            yield

    def _defer(self, model: Any, state_dict: dict[str, Any], load_config: Any, **_: Any) -> tuple[Any, None]:
        self.model, self.loading = model, replace(load_config, device_map={"": self.device})
        layers = dict(layers_of(model))
        self.layer_of = {name: path for path in layers for name, _ in layers[path].named_parameters(path, True, False)}
        resident: dict[str, Any] = {}
        made = dict(targets(model, state_dict, load_config.weight_mapping or []))
        tied = model.all_tied_weights_keys.keys() - set(made.values())
        for key, target in made.items():
            (self.sources[self.layer_of[target]] if target in self.layer_of else resident)[key] = state_dict[key]
        found, _ = convert_and_load_state_dict_in_model(model, resident, self.loading)
        for name, layer in self.layer_of.items():
            if layer in self.sources and name not in tied:
                like = model.get_parameter(name)
                absent = torch.full((), torch.nan, dtype=like.dtype, device=self.device).expand(like.shape)
                self.absent[name] = torch.nn.Parameter(absent, requires_grad=False)
                self.absent[name]._is_hf_initialized = True
                self._put(name, self.absent[name])
                found.missing_keys.discard(name)
        return found, None

    def begin(self, replacing: Replacement) -> None:
        """Once the model is loaded, and its weights are tied."""
        self.replacing = replacing
        if not self.absent:
            raise ParityError("this version of transformers loads the model in a way that parity cannot stream")
        stand_ins, parameters = set(self.absent.values()), dict(self.model.named_parameters(remove_duplicate=False))
        self.absent = {name: each for name, each in parameters.items() if each in stand_ins}
        replacing.apply(self.model, parameters.keys() - self.absent.keys())
        for layer in set(self.layer_of.values()):
            self.model.get_submodule(layer).register_forward_pre_hook(partial(self._enter, layer), prepend=True)

    @torch.no_grad()
    def together(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Each job stops before a layer that is not held, and goes on when all the others have come that far."""
        self.waiting = {}
        try:
            for job in jobs:
                greenlet(job).switch()
            while self.waiting:
                self._hold(layer := next(iter(self.waiting)))
                for each in self.waiting.pop(layer):
                    each.switch()
        finally:
            self.waiting = None

    def _enter(self, layer: str, *_: Any) -> None:
        if self.held == layer:
            return
        if self.waiting is None:
            self._hold(layer)
        else:
            self.waiting.setdefault(layer, []).append(job := getcurrent())
            assert job.parent is not None
            job.parent.switch()

    def _hold(self, layer: str) -> None:
        for name in self.filled:
            self._put(name, self.absent[name])
        own = {each for name, each in self.absent.items() if self.layer_of.get(name) == layer}
        layers = {self.layer_of.get(name) for name, each in self.absent.items() if each in own}
        self.held, self.filled = None, [name for name in self.absent if self.layer_of.get(name) in layers]
        tensors = {key: each for path in layers if path for key, each in self.sources.get(path, {}).items()}
        with on_one_thread(tensors):
            convert_and_load_state_dict_in_model(self.model, tensors, self.loading)
        now = {name: self.model.get_parameter(name) for name in self.filled}
        read = {self.absent[name]: each for name, each in now.items() if each is not self.absent[name]}
        for name in (name for name, each in now.items() if each is self.absent[name]):
            if self.absent[name] not in read:
                raise ParityError(f"the checkpoint lacks {name}, or has it in another shape; use a complete checkpoint")
            self._put(name, read[self.absent[name]])
        self.replacing.apply(self.model, self.filled)
        self.held = layer

    def _put(self, name: str, parameter: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, parameter)


def layers_of(model: Any) -> Iterator[tuple[str, Any]]:
    """The members of its lists of modules, and the tables and heads that are as large as its embedding."""
    large = model.get_input_embeddings().weight.numel()

    def below(parent: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, module in parent.named_children():
            is_member = isinstance(parent, CONTAINERS) and not isinstance(module, CONTAINERS)
            is_table = not any(True for _ in module.children()) and sum(map(torch.numel, module.parameters())) >= large
            yield from [(prefix + name, module)] if is_member or is_table else below(module, f"{prefix}{name}.")

    return below(model, "")
