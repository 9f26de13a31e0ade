"""With this folder on PYTHONPATH, each of parity's model processes logs the seconds that it spends inside transformers.

It knows nothing of parity's own steps: it times `from_pretrained`, `generate` and the model's outermost call.
"""

import functools
import os
import sys
import time

depth = 0


def log(kind, seconds):
    with open(os.environ["STOPWATCH_LOG"], "a") as file:  # noqa: PTH123
        print(kind, seconds, file=file)


def timed(function, kind):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        global depth
        start, depth = time.perf_counter(), depth + 1
        try:
            return function(*arguments, **options)
        finally:
            depth -= 1
            if not depth:
                log(kind, time.perf_counter() - start)

    return wrapper


if "parity_lib.runtime.host" in " ".join(sys.orig_argv):
    import gc

    gc.set_threshold(100_000)  # as the process is about to do
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    began = time.perf_counter()
    from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

    log("imports", time.perf_counter() - began)
    AutoModelForCausalLM.from_pretrained = timed(AutoModelForCausalLM.from_pretrained, "loads")
    GenerationMixin.generate = timed(GenerationMixin.generate, "passes")
    PreTrainedModel.__call__ = timed(PreTrainedModel.__call__, "passes")
