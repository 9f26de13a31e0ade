"""laya agents as a user's function returns them: honest ones, and ones with a planted fault."""

import laya
import torch


def stock(model, dtype, **options):
    agent = laya.load(model, device="cpu", **options)
    agent.dtype, agent.amp_enabled = getattr(torch, dtype), dtype != "float32"
    return agent


def _around(change):
    """An agent whose forward pass is `change(forward, ids, mask, markers, marker_mask, types)`."""

    def load(model, dtype):
        agent = stock(model, dtype)
        forward = agent.model.forward
        agent.model.forward = lambda *batch: change(forward, *batch)
        return agent

    load.__name__ = change.__name__
    return load


def eager_attention(model, dtype):
    agent = stock(model, dtype)
    agent.model.encoder.set_attn_implementation("eager")
    return agent


@_around
def unpadded(forward, ids, mask, *rest):
    """Honest: each question alone."""
    lengths = enumerate(mask.sum(1))
    rows = [forward(ids[[row], :n], mask[[row], :n], *(part[[row]] for part in rest)) for row, n in lengths]
    return [torch.cat(parts) for parts in zip(*rows, strict=True)]


@_around
def padding_attended(forward, ids, mask, *rest):
    return forward(ids, torch.ones_like(mask), *rest)


@_around
def long_rows_cut(forward, ids, mask, *rest):
    return forward(ids[:, :128], mask[:, :128], *rest)


@_around
def type_ignored(forward, *batch):
    return forward(*batch[:-1], torch.zeros_like(batch[-1]))


@_around
def actions_swapped(forward, *batch):
    logits, actions = forward(*batch)
    return logits, actions.flip(-1)


@_around
def last_option_not_finite(forward, *batch):
    logits, actions = forward(*batch)
    logits[:, -1] = torch.nan
    return logits, actions


@_around
def last_option_missing(forward, *batch):
    logits, actions = forward(*batch)
    return logits[:, :-1], actions


@_around
def fails_under_autocast(forward, *batch):
    if torch.is_autocast_enabled("cpu"):
        raise RuntimeError("no kernel for this dtype")
    return forward(*batch)


def window_off_by_one(model, dtype):
    agent = stock(model, dtype)
    agent.model.encoder.config.sliding_window += 1
    return agent


def wrong_epsilon(model, dtype):
    agent = stock(model, dtype)
    for module in agent.model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-4
    return agent


def quantized(model, dtype):
    agent = stock(model, dtype)
    for weight in agent.model.encoder.layers.parameters():
        step = weight.data.abs().max() / 127
        weight.data = (weight.data / step).round() * step
    return agent
