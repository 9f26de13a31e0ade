"""Compute the same rows of logits in other ways: in padded batches, in chunks over a cache, and token by token."""

import inspect
from collections.abc import Iterator
from itertools import accumulate, cycle, takewhile
from typing import Any

import torch
from transformers import DynamicCache

from parity_lib.common.arrays import to_float32
from parity_lib.common.errors import ParityError
from parity_lib.common.precision import Precision
from parity_lib.core.evidence.inputs import Task
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.kernels.evidence import Invariance

CHUNKS = (7, 1, 63, 2, 5, 65, 13)
DECODED = 12


@torch.no_grad()
def compare_ways(runner: Runner, cases: list[list[int]], task: Task, precision: Precision) -> list[Invariance]:
    model = runner.model
    if runner.logits is None or not hasattr(model, "can_generate"):
        raise ParityError("it is not a transformers model")
    alone = [_forward(model, [ids])[0] for ids in cases]
    for ids, rows in zip(cases, alone, strict=True):
        if to_float32(runner.logits(ids)).tobytes() != to_float32(rows).tobytes():
            raise ParityError("its logits are not those of the model that it holds, or do not repeat")
    return [_compare(precision, way, alone, found) for way, found in _ways(model, cases, task)]


def _ways(model: Any, cases: list[list[int]], task: Task) -> Iterator[tuple[str, list[Any]]]:
    """For each way, the last rows of each case."""
    width, pad = max(map(len, cases)), getattr(model.config, "pad_token_id", None) or 0
    mask = [[1] * len(ids) + [0] * (width - len(ids)) for ids in cases]
    logits = _forward(model, [ids + [pad] * (width - len(ids)) for ids in cases], attention_mask=mask)
    yield "in a batch, padded on the right", [rows[: len(ids)] for rows, ids in zip(logits, cases, strict=True)]
    if task != "causal" or not {"cache", "position_ids"} <= set(inspect.signature(model.forward).parameters):
        return

    tokens, left = torch.tensor([[pad] * (width - len(ids)) + ids for ids in cases]), torch.tensor(mask).flip(1)
    for way, ends in (
        ("in a batch, padded on the left", [width]),
        (f"in that batch, the last {DECODED} tokens one by one", range(max(width - DECODED, 1), width + 1)),
    ):
        logits = _in_steps(model, tokens, left, list(ends))
        yield way, [rows[-len(ids) :] for rows, ids in zip(logits, cases, strict=True)]
    chunked = []
    for ids in cases:
        ends = [*takewhile(len(ids).__gt__, accumulate(cycle(CHUNKS))), len(ids)]
        chunked.append(_in_steps(model, torch.tensor([ids]), torch.ones(1, len(ids), dtype=torch.long), ends)[0])
    yield f"alone, in chunks of {min(CHUNKS)} to {max(CHUNKS)} tokens", chunked


def _in_steps(model: Any, tokens: Any, mask: Any, ends: list[int]) -> Any:
    cache, positions = DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp(min=0)
    parts = [
        _forward(model, tokens[:, start:end], cache, attention_mask=mask[:, :end], position_ids=positions[:, start:end])
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(parts, dim=1)


def _forward(model: Any, tokens: Any, cache: Any = None, **more: Any) -> Any:
    """[batch, rows, logits]; a classifier has one row."""
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(torch.as_tensor(tokens))} | more
    tensors = {name: torch.as_tensor(value, device=model.device) for name, value in given.items()}
    logits = model(**tensors, **({} if cache is None else {"cache": cache, "use_cache": True})).logits
    return logits.view(len(logits), -1, logits.shape[-1])


def _compare(precision: Precision, way: str, alone: list[Any], found: list[Any]) -> Invariance:
    unequal, not_finite, largest, typical, worst = 0, 0, 0.0, 0.0, 0.0
    for expected, rows in zip(alone, found, strict=True):
        differs = expected.float().view(torch.int32) != rows.float().view(torch.int32)
        difference = (rows.float() - expected.float()).where(differs, 0)
        not_finite += int((~difference.isfinite()).any(dim=1).sum())
        difference = difference.nan_to_num(1e15, 1e15, -1e15)
        centred = difference - difference.mean(dim=1, keepdim=True) * (difference.shape[1] > 1)
        unequal += int(differs.any(dim=1).sum())
        largest = max(largest, difference.abs().max().item())
        errors = centred.cpu().double().square().mean(dim=1)
        typical, worst = max(typical, errors.median().item()), max(worst, errors.max().item())
    return Invariance(
        precision=precision,
        way=way,
        rows=sum(map(len, alone)),
        unequal=unequal,
        largest=largest,
        typical=typical,
        worst=worst,
        not_finite=not_finite,
    )
