"""Reuse transformers' caches between requests."""

import copy
from collections import deque
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from parity_lib.core.generation import Generation, Sampling, shared_length
from parity_lib.engines.torch import model as torch_engine

MOST_ENTRIES = 48


class Store:
    """Keeps the cache of each request, and starts the next from a copy of the one that shares the most with it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.entries: deque[tuple[list[int], Any]] = deque(maxlen=MOST_ENTRIES)

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        return [self._serve(prompt, sampling) for prompt in prompts]

    def _serve(self, prompt: list[int], sampling: Sampling) -> Generation:
        cached, cache = self.fetch(prompt)
        options = {"cache": cache, "use_cache": True, "cache_implementation": None}
        (generation,) = torch_engine.generate(self.model, [prompt], sampling, **options)
        # `generate` never feeds the last token that it chose.
        generation.final_logits = self._feed(list(generation.tokens[-1:]), cache)
        generation.cached_tokens, generation.state = cached, cache
        self.entries.append(([*prompt, *generation.tokens], cache))
        return generation

    def fetch(self, prompt: list[int]) -> tuple[int, Any]:
        """The last token of the prompt is always computed, for its logits."""
        matches = [(shared_length(ids, prompt[:-1]), len(ids), cache) for ids, cache in reversed(self.entries)]
        for shared, length, stored in sorted(matches, key=lambda match: (-match[0], match[1])):
            if shared and (cache := self.cropped(stored, length - shared)) is not None:
                return shared, cache
        return 0, DynamicCache(config=self.model.config)

    def cropped(self, stored: Any, tokens: int) -> Any:
        """None where the tokens cannot be taken back, as from recurrent state or a window that has moved on."""
        cache = copy.deepcopy(stored)
        try:
            if tokens:
                cache.crop(-tokens)
        except RuntimeError:
            return None
        return cache

    @torch.no_grad()
    def _feed(self, ids: list[int], cache: Any) -> Any:
        tokens = torch.tensor([ids], device=self.model.device)
        return self.model(input_ids=tokens, cache=cache, use_cache=True).logits[0, -1]

    def replay(self, ids: list[int]) -> tuple[Any, Any]:
        cache = DynamicCache(config=self.model.config)
        return cache, self._feed(ids, cache)

    def forget(self) -> None:
        self.entries.clear()

    def save(self, folder: Path) -> None:
        torch.save(self.entries[-1], folder / "state.pt")

    def restore(self, folder: Path) -> None:
        """transformers has no format for a cache but pickle. The file is this run's own, in its private folder."""
        self.entries.append(torch.load(folder / "state.pt", weights_only=False))
