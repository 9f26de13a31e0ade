"""The options that a large model needs of its server. A proof holds them, so only those that load no code are known."""

import re
from typing import Any

from parity_lib.common.errors import ParityError, suggest

WHOLE, NUMBER, SWITCH = r"\d+", r"\d+(\.\d+)?", "True"
KNOWN = {
    "vllm": {
        "tensor-parallel-size": WHOLE,
        "pipeline-parallel-size": WHOLE,
        "enable-expert-parallel": SWITCH,
        "gpu-memory-utilization": NUMBER,
        "cpu-offload-gb": NUMBER,
        "max-num-seqs": WHOLE,
        "max-num-batched-tokens": WHOLE,
        "enforce-eager": SWITCH,
    },
    "llama.cpp": {
        "gpu-layers": rf"{WHOLE}|auto|all",
        "split-mode": "none|layer|row|tensor",
        "tensor-split": rf"{NUMBER}(,{NUMBER})*",
        "main-gpu": WHOLE,
        "cpu-moe": SWITCH,
        "n-cpu-moe": WHOLE,
        "parallel": WHOLE,
    },
}


def arguments(runtime: str, options: Any) -> list[str]:
    """A name may have underscores for its hyphens. A switch that is false is left out."""
    if not isinstance(options, dict):
        raise ParityError(f"launch_options is {options!r}; expected names with values")
    known, found = KNOWN.get(runtime, {}), []
    for given, value in options.items():
        name = str(given).replace("_", "-")
        if name not in known:
            hint = suggest(name, known) if known else "it takes none"
            raise ParityError(f'{runtime} is not launched with "{given}"; {hint}')
        if value is False and known[name] == SWITCH:
            continue
        if not re.fullmatch(known[name], str(value), re.ASCII):
            raise ParityError(f'the launch option "{given}" cannot be {value!r}')
        found += [f"--{name}"] if known[name] == SWITCH else [f"--{name}", str(value)]
    return found
