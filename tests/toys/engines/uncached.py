"""A whole engine in one file: a transformers model that keeps no cache. With +drifting, its last bits wander."""

from itertools import count

from parity_lib.core.engines import Engine
from parity_lib.runtime.runner import Load, Runner

ENGINE = Engine("uncached", __name__, needs=("torch", "transformers"), options=("drifting",))


def load(request: Load) -> Runner:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(request.checkpoint.folder, dtype=request.dtype)
    calls, drift = count(), 2**-23 * ("drifting" in request.engine.options)

    @torch.no_grad()
    def logits(ids: list[int]) -> torch.Tensor:
        return model(torch.tensor([ids]), use_cache=False).logits[0] * (1 + drift * (next(calls) % 2))

    return Runner(logits=logits, precision=request.dtype, device="cpu")


def working_devices() -> list[str]:
    return ["cpu"]
