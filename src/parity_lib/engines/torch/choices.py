"""How close each of a model's discrete choices was: of experts, of their groups, or of the keys that it attends to."""

import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity_lib.common.arrays import Array, to_float32

CHOOSES = re.compile("experts_per_tok|top_?k|moe_k$|ffn_config")
"""The config of a model that makes such choices has one of these fields."""


@dataclass
class _Pass:
    tokens: int = 0
    by_top_k: list[Any] = field(default_factory=list)
    by_router: list[Any] = field(default_factory=list)


class Choices(TorchFunctionMode):
    """While it is entered, it sees the scores of each `topk`. A router that calls none shows its logits instead."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        self.latest = ContextVar[_Pass]("margins")  # cases that walk together each have their own context
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        for module in model.modules():
            if self.chosen and type(module).__name__.endswith("Router"):
                module.register_forward_hook(self._route)

    @staticmethod
    def made_by(model: Any) -> bool:
        return any(value and CHOOSES.search(name) for name, value in model.config.get_text_config().to_dict().items())

    def _begin(self, _model: Any, _given: Any, options: dict[str, Any]) -> None:
        self.latest.set(_Pass(options["input_ids"].numel() if "input_ids" in options else 0))

    def _route(self, _router: Any, _given: Any, output: Any) -> None:
        self.latest.get(_Pass()).by_router.append(
            _margins(output[0] if isinstance(output, tuple) else output, self.chosen)
        )

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        # Scores for each group of each token are summed after their `topk`, and a tie there changes nothing.
        if function in (torch.topk, torch.Tensor.topk) and args and args[0].shape[:-2].numel() == 1:
            self.latest.get(_Pass()).by_top_k.append(_margins(args[0], output[0].shape[-1]))
        return output

    def margins(self) -> Array | None:
        """For each token of the latest pass, the least of any choice."""
        latest = self.latest.get(_Pass())
        for found in filter(None, (latest.by_top_k, latest.by_router)):
            if latest.tokens and len(joined := torch.cat(found)) % latest.tokens == 0:
                return to_float32(joined.view(-1, latest.tokens).amin(0))
        return None


def _margins(scores: Any, chosen: Any) -> Any:
    """From the last that is chosen to the first that is not, relative to the scores. Probabilities count as logits."""
    scores = scores.detach().float().reshape(-1, scores.shape[-1])
    if scores.shape[-1] <= chosen:
        return torch.full((len(scores),), torch.inf, device=scores.device)
    if scores.min() >= 0 and (scores.sum(-1) - 1).abs().max() < 1e-3:
        scores = scores.clamp(min=1e-30).log()
        scores = scores - scores.mean(-1, keepdim=True)
    live = scores.masked_fill(scores <= torch.finfo(scores.dtype).min / 2, torch.nan)  # the others are masked
    top = live.masked_fill(live.isnan(), -torch.inf).topk(chosen + 1).values
    return ((top[:, -2] - top[:, -1]) / live.square().nanmean(-1).sqrt().clamp(min=1e-30)).nan_to_num(torch.inf)
