"""Which functions a loaded model calls, so that two runs can be shown to run the same code."""

import cProfile
import gc
import re
import sys

from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.generation import Sampling
from parity_lib.runtime.runner import Runner

STEPS = 3
DECORATION = re.compile(r"^<built-in method |( at 0x\w+)?>$")
"""An address differs from one process to the next."""


def functions_called(runner: Runner, span: ScoringRequest | None, batches: list[list[list[int]]]) -> set[str] | None:
    """While it scores a span and decodes these batches, which it has run before: a first call also sets things up.

    Methods of tensors and lists are left out, since a cast is no other code. None if a profiler is running already.
    """
    if sys.getprofile() is not None:
        return None
    collecting = gc.isenabled()
    gc.disable()  # or finalizers would show up at random
    try:
        with cProfile.Profile() as profile:
            if span is not None and runner.decide is not None:
                runner.decide(span.batch)
            elif span is not None and runner.logits is not None:
                runner.forward(span.ids, span.segments)
            if runner.generate is not None:
                for prompts in batches:
                    runner.generate(prompts, Sampling(max_tokens=STEPS))
    finally:
        if collecting:
            gc.enable()
    called = (entry.code for entry in profile.getstats())
    names = (code if isinstance(code, str) else code.co_qualname for code in called)
    return {DECORATION.sub("", name) for name in names if not name.startswith("<method")}
