"""Speculation on an mlx-lm model: its own speculative decoding, and its cache as rows for parity's loop."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.cache import BatchKVCache, KVCache, make_prompt_cache

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.mlx import model as mlx_engine
from parity_lib.runtime.checkpoint import MLX
from parity_lib.runtime.runner import Load, Runner

NAME = "mlx-lm's speculative decoding"
DRAFTERS = ("model",)


def load_drafter(request: Load, _vocabulary: int | None) -> Runner:
    return mlx_engine.load(replace(request, engine=MLX))


def plain(model: Any, prompt: list[int], sampling: Sampling) -> Generation:
    return mlx_engine.generate(model, [prompt], sampling)[0]


class _Watched:
    """The target, with its latest logits kept. A logits processor could not tell them from the drafter's."""

    def __init__(self, model: Any) -> None:
        self.model, self.latest = model, mx.array([])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.latest = self.model(*arguments, **options)
        return self.latest


def speculate(model: Any, _draft: str, drafter: Any, prompt: list[int], sampling: Sampling, **more: Any) -> Generation:
    target, sampler = _Watched(model), mlx_engine.seeded_sampler(sampling)
    options = {"num_draft_tokens": sampling.depth, "max_tokens": sampling.max_tokens, "sampler": sampler} | more
    if penalties := mlx_engine.penalties(sampling, prompt, unseen=len(prompt) - 1):
        options["logits_processors"] = [*more.get("logits_processors", ()), *penalties]
    tokens, rows, cycles, block = [], [], [], None
    for token, _, from_draft in speculative_generate_step(mx.array(prompt), target, drafter, **options):
        if block is not target.latest:
            block = target.latest
            cycles.append((block.shape[1] - 1, 0))
        drafted, accepted = cycles[-1]
        tokens.append(token)
        rows.append(block[0, accepted])
        cycles[-1] = (drafted, accepted + from_draft)
        if token in sampling.stop_ids:
            break
    return Generation(tokens, cycles=cycles, logits=mx.stack(rows))


def has_rows(model: Any) -> bool:
    return all(type(layer) is KVCache for layer in make_prompt_cache(model))


class CachedRows:
    """All rows in mlx-lm's batch cache, which drops a row's last tokens by rolling them round into its left padding."""

    def __init__(self, model: Any, starts: list[list[int]]) -> None:
        self.model, self.cache = model, [BatchKVCache([0] * len(starts)) for _ in make_prompt_cache(model)]
        if any(starts):
            self._forward(starts)
            mx.eval([layer.keys_and_values() for layer in self.cache])

    def _forward(self, blocks: list[list[int]]) -> Any:
        width = max(map(len, blocks))
        logits = self.model(mx.array([ids + [0] * (width - len(ids)) for ids in blocks]), cache=self.cache)
        self.rewind([width - len(ids) for ids in blocks])
        return logits

    def feed(self, blocks: list[list[int]]) -> list[Array]:
        logits = to_float32(self._forward(blocks))
        return [row[: len(block)].copy() for row, block in zip(logits, blocks, strict=True)]

    def rewind(self, counts: list[int]) -> None:
        for layer in self.cache:
            layer.trim(min(counts))
            layer.prepare(right_padding=[count - min(counts) for count in counts])
            layer.finalize()
