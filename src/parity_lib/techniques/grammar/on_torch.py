"""Logits processors in transformers, where one serves all rows of a batch."""

from typing import Any

import torch
from transformers import LogitsProcessorList

from parity_lib.common.arrays import Array
from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.torch import model as torch_engine
from parity_lib.techniques.speculative import on_torch as torch_speculation

NAME = "transformers"
PER_ROW = False


def generate(model: Any, prompts: list[list[int]], sampling: Sampling, processors: list[Any]) -> list[Generation]:
    options = torch_speculation.NO_DRAFTS | {"logits_processor": LogitsProcessorList(processors)}
    return torch_engine.generate(model, prompts, sampling, **options)


def speculate(
    model: Any, draft: str, drafter: Any, prompt: list[int], sampling: Sampling, processor: Any, _width: int
) -> Generation:
    processors = LogitsProcessorList([processor])
    return torch_speculation.speculate(model, draft, drafter, prompt, sampling, logits_processor=processors)


def arguments(model: Any, rows: list[list[int]], logits: Array) -> tuple[Any, Any]:
    return torch.tensor(rows, device=model.device), torch.tensor(logits, device=model.device)


def wait(logits: Any) -> None:
    if logits.device.type != "cpu":
        torch.accelerator.synchronize()
