"""Speculation on a transformers model: its assisted generation, and its cache as rows for parity's own loop."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, MtpCache
from transformers.modeling_layers import MtpModel

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.generation import Generation, Sampling, shared_length
from parity_lib.engines.torch import model as torch_engine
from parity_lib.runtime.runner import Load, Runner

NAME = "transformers' assisted generation"
DRAFTERS = ("lookup", "mtp", "model")
NO_DRAFTS = dict.fromkeys(["prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"])


def load_drafter(request: Load, vocabulary: int | None) -> Runner:
    drafter = torch_engine.load(request)
    head = drafter.driven.get_output_embeddings()
    if vocabulary and type(head) is torch.nn.Linear and head.bias is None:
        # The saving of a reduced vocabulary is in this product. The embeddings, which may be tied to it, stay whole.
        head.weight, head.out_features = (
            torch.nn.Parameter(head.weight[:vocabulary]),
            min(vocabulary, head.out_features),
        )
    return drafter


def plain(model: Any, prompt: list[int], sampling: Sampling) -> Generation:
    return torch_engine.generate(model, [prompt], sampling, **NO_DRAFTS)[0]


def speculate(model: Any, draft: str, drafter: Any, prompt: list[int], sampling: Sampling, **more: Any) -> Generation:
    options: dict[str, Any] = {"use_mtp": True} if draft == "mtp" else {"prompt_lookup_num_tokens": sampling.depth}
    if drafter is not None:
        # The drafter's own settings would deepen a draft, or end it where the drafter is unsure.
        drafter.generation_config = transformers.GenerationConfig(
            num_assistant_tokens=sampling.depth,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0.0,
        )
        options = {"assistant_model": drafter}
    watch = _Cycles()
    with model.register_forward_pre_hook(watch.verifying, with_kwargs=True):
        generation = torch_engine.generate(model, [prompt], sampling, streamer=watch, **NO_DRAFTS | options | more)[0]
    return replace(generation, cycles=watch.cycles)


class _Cycles:
    """transformers reports no cycles. The target's input shows each draft, and a streamer is told what was kept."""

    def __init__(self) -> None:
        self.cycles: list[tuple[int, int]] = []
        self.fed: list[int] | None = None
        self.known = 0
        """How many tokens of the next pass are not drafts: the prompt at first, and then one."""

    def verifying(self, _model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.fed = (arguments[0] if arguments else options["input_ids"])[0].tolist()

    def put(self, kept: Any) -> None:
        if self.fed is None:
            self.known = kept.shape[-1]
            return
        drafts, self.known = self.fed[self.known :], 1
        self.cycles.append((len(drafts), shared_length(drafts, kept.flatten().tolist())))

    def end(self) -> None:
        pass


def head_logits(model: Any) -> Callable[[list[int]], Array]:
    """What the first layer of the MTP head drafts after each token. It reads the target's state one token back."""
    head = cache(lambda: MtpModel.from_pretrained(model, device_map={"": model.device}))

    @torch.no_grad()
    def logits(ids: list[int]) -> Array:
        tokens = torch.tensor([ids], device=model.device)
        output = model(input_ids=tokens, output_hidden_states=True)
        if len(ids) > 1:
            positions = torch.arange(1, len(ids), device=model.device)[None]
            past = MtpCache(config=model.config.get_mtp_config())
            states = head().forward_layer(0, output.hidden_states[-1][:, :-1], positions, past, input_ids=tokens[:, 1:])
            output.logits[:, 1:] = head().shared_head(states)
        return to_float32(output.logits[0])

    return logits


def has_rows(model: Any) -> bool:
    """A window would count the holes that rejected drafts leave, and a recurrent state cannot hold any."""
    layers = transformers.DynamicCache(config=model.config).layers
    takes = inspect.signature(type(getattr(model, "_orig_mod", model)).forward).parameters
    return all(type(layer) is DynamicLayer for layer in layers) and {"position_ids", "cache"} <= set(takes)


class CachedRows:
    """All rows in one cache. Padding, and the tokens that one row took back and another did not, are masked holes."""

    def __init__(self, model: Any, starts: list[list[int]]) -> None:
        self.model, self.cache = model, transformers.DynamicCache(config=model.config)
        self.mask = torch.zeros(len(starts), 0, dtype=torch.long, device=model.device)
        if any(starts):
            self._forward(starts, **({"logits_to_keep": 1} if model._supports_logits_to_keep() else {}))

    @torch.no_grad()
    def _forward(self, blocks: list[list[int]], **options: Any) -> Any:
        width, new = max(map(len, blocks)), self.mask.new_tensor
        self.mask = torch.cat([self.mask, new([[0] * (width - len(ids)) + [1] * len(ids) for ids in blocks])], dim=1)
        return self.model(
            input_ids=new([[0] * (width - len(ids)) + ids for ids in blocks]),
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
            cache=self.cache,
            use_cache=True,
            **options,
        ).logits

    def feed(self, blocks: list[list[int]]) -> list[Array]:
        logits = self._forward(blocks)
        return [to_float32(row[len(row) - len(block) :]) for row, block in zip(logits, blocks, strict=True)]

    def rewind(self, counts: list[int]) -> None:
        from_the_end = self.mask.flip(1).cumsum(1).flip(1)
        self.mask = self.mask * (from_the_end > self.mask.new_tensor(counts)[:, None])
        unused = int((self.mask.flip(1).cumsum(1).sum(0) == 0).sum())
        self.cache.crop(-unused)
        self.mask = self.mask[:, : self.mask.shape[1] - unused]
