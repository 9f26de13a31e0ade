"""What a run will load, and about how much memory and disk that needs. It reads only headers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.plugins import engine_named, parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime import memory
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.runner import Load
from parity_lib.runtime.sides import checkpoint_of

COPIES_OF_LOGITS = 4
"""Each side's, at two precisions."""
RERUN = "candidate in float32"
WORTH_SHOWING = 1e9
"""Parameters."""


@dataclass(frozen=True)
class Plan:
    steps: pd.DataFrame
    disk: float
    """In bytes."""
    large: bool

    def __repr__(self) -> str:
        table = self.steps.to_string(index=False, na_rep="")
        return f"{table}\nScratch files need up to {self.disk / 1e9:.1f} GB of disk."


def plan(candidate: Load, inputs: Inputs, passes: Sequence[Pass], settings: Settings, portable: bool) -> Plan:
    """A reference of which even one layer cannot fit is refused."""
    loads = {f"candidate at its own {candidate.dtype}": candidate}
    if candidate.dtype != "float32" and settings.require != "identical":
        loads[RERUN] = replace(candidate, dtype="float32")
    if not portable and parse_engine(settings.reference).kind != "recording":
        original = checkpoint_of(settings, "reference")
        exact = Load(original.stock_engine, original, "float32")
        loads |= {"reference in float32": exact, "floor in float64": replace(exact, reordering="float64")}
        loads |= {f"stock path in {candidate.dtype}": replace(exact, dtype=candidate.dtype)}

    rows = []
    for step, load in loads.items():
        if load is candidate or not memory.shortage(settings, load):
            how, needs = "whole", memory.needs(load)
        elif step == RERUN and not memory.can_stream(load):
            how, needs = "left out", math.nan
        else:
            streamed = memory.can_stream(load)
            how, needs = "a layer at a time" if streamed else "whole", memory.needs(replace(load, streamed=streamed))
            if needs > max(memory.free(), memory.allowance(settings)):
                why = "even a layer at a time" if streamed else "and only transformers' safetensors can be streamed"
                raise ParityError(f"the {step} needs about {needs / 1e9:.1f} GB, which is more than is free, {why}")
        rows.append((step, how, round(needs / 1e9, 1)))

    steps = pd.DataFrame(rows, columns=["step", "weights", "memory, GB"])
    size = memory.parameters(candidate.checkpoint)
    kept = (each for each in passes if not (portable and each.spec.kind == "prefill"))
    disk = COPIES_OF_LOGITS * 4 * inputs.vocab_size * sum(each.size(inputs, settings) for each in kept)
    lossy = candidate.checkpoint.mlx_quantized or settings.budget is not None
    if lossy and not portable and copies_weights(candidate, settings):
        disk += 4 * size * (1 + (RERUN in loads))
    return Plan(steps, disk, large=size > WORTH_SHOWING or bool((steps["weights"] != "whole").any()))


def copies_weights(candidate: Load, settings: Settings) -> bool:
    """Whether its weights, if they are lossy, have to be written out for the reference."""
    engine = engine_named(candidate.engine.kind)
    as_the_reference = candidate.checkpoint.foreign and settings.candidate_model is None and settings.budget is None
    return not (engine and engine.reads_weights) and not as_the_reference
