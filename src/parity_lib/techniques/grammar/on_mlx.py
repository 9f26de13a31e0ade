"""Logits processors in mlx-lm, where each row of a batch has one of its own."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.mlx import model as mlx_engine
from parity_lib.techniques.sampling.lookup import followers
from parity_lib.techniques.speculative import on_mlx as mlx_speculation

NAME = "mlx-lm"
PER_ROW = True


def generate(model: Any, prompts: list[list[int]], sampling: Sampling, processors: list[Any]) -> list[Generation]:
    return mlx_engine.generate(model, prompts, sampling, processors)


def speculate(
    model: Any, draft: str, drafter: Any, prompt: list[int], sampling: Sampling, processor: Any, width: int
) -> Generation:
    if draft == "mtp":
        raise ParityError("mlx-lm cannot draft with an MTP head; set draft to lookup or to a model")
    drafter = _Lookup(width) if drafter is None else drafter
    return mlx_speculation.speculate(model, draft, drafter, prompt, sampling, logits_processors=[processor])


def arguments(_model: Any, rows: list[list[int]], logits: Array) -> tuple[Any, Any]:
    return mx.array(rows[0]), mx.array(logits)


def wait(logits: Any) -> None:
    mx.eval(logits)


class _Lookup:
    """Prompt lookup in the shape of a draft model, the only drafter that mlx-lm takes. Its cache holds the ids."""

    def __init__(self, width: int) -> None:
        self.width = width

    def make_cache(self) -> list[Any]:
        return [KVCache()]

    def __call__(self, tokens: Any, cache: list[Any]) -> Any:
        column = tokens.astype(mx.int32).reshape(1, 1, -1, 1)
        ids = cache[0].update_and_fetch(column, column)[0].flatten().tolist()
        logits = mx.zeros((1, 1, self.width))
        if places := followers(ids):
            logits[0, 0, ids[max(places)]] = 1.0
        return logits
