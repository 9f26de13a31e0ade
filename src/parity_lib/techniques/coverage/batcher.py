"""A small serving engine on a transformers model, to plant faults of serving in. Each step of it is one method."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.generation import (
    FEATURES,
    Generation,
    Sampling,
    Samplings,
    distribution,
    draw,
    each_row,
    penalized,
)


@dataclass
class Request:
    prompt: list[int]
    sampling: Sampling
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.sampling.max_tokens or self.tokens[-1] in self.sampling.stop_ids


class Batcher:
    """It pads on the left, prefills in chunks, and takes a row out of its cache as soon as that has finished."""

    features = FEATURES

    def __init__(self, model: Any) -> None:
        self.model, self.chunk = model, min(2048, model.config.get_text_config().max_position_embeddings // 2)

    def logits(self, ids: list[int]) -> Any:
        return self.prefill([ids])[0]

    def generate(self, prompts: list[list[int]], sampling: Samplings) -> list[Generation]:
        pairs = enumerate(zip(prompts, each_row(sampling, len(prompts)), strict=True))
        requests = [Request(prompt, own, np.random.default_rng([own.seed, row])) for row, (prompt, own) in pairs]
        running, logits = requests, self.prefill(prompts)
        while True:
            for request, row in zip(running, to_float32(logits[:, -1]), strict=True):
                request.logits.append(row)
                request.tokens.append(self.choose(row, request, running))
            staying = [row for row, request in enumerate(running) if not request.done]
            if not staying:
                return [Generation(each.tokens, logits=np.stack(each.logits)) for each in requests]
            if len(staying) < len(running):
                self.compact(staying)
                running = [running[row] for row in staying]
            logits = self.step([request.tokens[-1:] for request in running])

    def prefill(self, prompts: list[list[int]]) -> Any:
        width = max(map(len, prompts))
        self.cache, self.mask = DynamicCache(), torch.zeros(len(prompts), 0, dtype=torch.long, device=self.model.device)
        tokens = self.mask.new_tensor([[0] * (width - len(ids)) + ids for ids in prompts])
        real = self.mask.new_tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts])
        chunks = zip(tokens.split(self.chunk, 1), real.split(self.chunk, 1), strict=True)
        return torch.cat([self.feed(*chunk) for chunk in chunks], dim=1)

    def step(self, tokens: list[list[int]]) -> Any:
        return self.feed(self.mask.new_tensor(tokens), self.mask.new_ones(len(tokens), 1))

    @torch.no_grad()
    def feed(self, tokens: Any, real: Any) -> Any:
        self.mask = torch.cat([self.mask, real], dim=1)
        positions = self.positions(tokens.shape[1])
        return self.model(input_ids=tokens, attention_mask=self.mask, position_ids=positions, cache=self.cache).logits

    def positions(self, new: int) -> Any:
        return (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new:]

    def compact(self, staying: list[int]) -> None:
        self.cache.batch_select_indices(self.mask.new_tensor(staying))
        self.mask = self.mask[staying]

    def choose(self, logits: Array, request: Request, running: list[Request]) -> int:
        scores = penalized(logits, request.sampling, request.prompt, request.tokens)
        return draw(distribution(scores, request.sampling), request.rng)
