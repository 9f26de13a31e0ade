"""Reuse state between requests through mlx-lm's own prompt cache, the one that its server uses."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import LRUPromptCache, load_prompt_cache, make_prompt_cache, save_prompt_cache

from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.mlx import model as mlx_engine

MOST_ENTRIES = 48
MODEL = "model"
"""The key of the weights. A store serves one loaded model."""


class Store:
    def __init__(self, model: Any) -> None:
        self.model, self.entries = model, LRUPromptCache(MOST_ENTRIES)
        self.latest: tuple[list[int], Any]

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        return [self._serve(prompt, sampling) for prompt in prompts]

    def _serve(self, prompt: list[int], sampling: Sampling) -> Generation:
        cached, cache = self.fetch(prompt)
        tokens: list[int] = []
        steps: list[Any] = []
        options = {"sampler": mlx_engine.seeded_sampler(sampling), "logits_processors": [mlx_engine.keeper(steps)]}
        rest = mx.array(prompt[cached:])
        for token, _ in generate_step(rest, self.model, max_tokens=sampling.max_tokens, prompt_cache=cache, **options):
            tokens.append(token)
            if token in sampling.stop_ids:
                break
        # `generate_step` runs one step ahead, so the cache holds the last token too.
        logits = mx.concatenate(steps)
        mx.eval(logits)
        self.latest = ([*prompt, *tokens], cache)
        self.entries.insert_cache(MODEL, *self.latest)
        return Generation(tokens, cached_tokens=cached, logits=logits[:-1], state=cache, final_logits=logits[-1])

    def fetch(self, prompt: list[int]) -> tuple[int, Any]:
        cache, rest = self.entries.fetch_nearest_cache(MODEL, prompt)
        if cache is None:
            return 0, make_prompt_cache(self.model)
        # The last token of the prompt is always computed, for its logits.
        return (len(prompt) - len(rest), cache) if rest else self.fetch(prompt[:-1])

    def replay(self, ids: list[int]) -> tuple[Any, Any]:
        cache = make_prompt_cache(self.model)
        return cache, self.model(mx.array([ids]), cache=cache)[0, -1]

    def forget(self) -> None:
        self.entries = LRUPromptCache(MOST_ENTRIES)

    def save(self, folder: Path) -> None:
        ids, cache = self.latest
        save_prompt_cache(str(folder / "state.safetensors"), cache, {"ids": json.dumps(ids)})

    def restore(self, folder: Path) -> None:
        cache, notes = load_prompt_cache(str(folder / "state.safetensors"), return_metadata=True)
        self.entries.insert_cache(MODEL, json.loads(notes["ids"]), cache)
