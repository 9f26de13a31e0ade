"""Time the tilelang engine beside torch, in float32 arithmetic, and hold it to its targets on one thread.

Usage: python benchmarks/kernel_speed.py [--model MODEL] [--device DEVICE] [--turns N]
All paths take turns in one process. A figure is the median over the turns of a ratio within one turn.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from parity_lib import accelerate
from parity_lib.common.defaults import DEFAULT_MODEL
from parity_lib.runtime.hardware import processor

PROMPT, VERIFIED, STEPS = 256, 5, 4
STREAMED_BYTES = 2**29
DECODE, VERIFY = "decode 1 token", f"verify {VERIFIED} tokens"
PREFILL, SCORE = f"prefill {PROMPT} tokens", f"score {PROMPT} tokens"
LEAST_SPEED_UP = {DECODE: 1.3, PREFILL: 1.0}
MOST_FOR_VERIFYING = 1.5


def jobs(model, ids):
    """Prefill keeps the last row of logits, as `generate` does, and scoring all. Steps follow the same prompt."""
    cache = DynamicCache(config=model.config)
    model(ids[:, :PROMPT], cache=cache)

    def step(tokens):
        model(ids[:, PROMPT : PROMPT + tokens], cache=cache)
        cache.crop(-tokens)

    return {
        DECODE: (lambda: step(1), STEPS),
        VERIFY: (lambda: step(VERIFIED), STEPS),
        PREFILL: (lambda: model(ids[:, :PROMPT], logits_to_keep=1), 1),
        SCORE: (lambda: model(ids[:, :PROMPT]), 1),
    }


def seconds(work, repeats, device):
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if device != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def take_turns(works, turns, device):
    times = {name: [] for name in works}
    for turn in range(1 + turns):
        for name in sorted(works, key=lambda name: name[1])[:: 1 if turn % 2 else -1]:
            times[name].append(seconds(*works[name], device))
    return {name: taken[1:] for name, taken in times.items()}


def ratio(numerators, denominators):
    return statistics.median(one / other for one, other in zip(numerators, denominators, strict=True))


def show(times, weight_bytes):
    """Print the table, and return the targets that were missed."""
    missed = []
    print("| Work | torch, eager attention | torch, SDPA | tilelang | Speed-up over each |\n|---|---|---|---|---|")
    for job in (DECODE, VERIFY, PREFILL, SCORE):
        medians = [f"{1000 * statistics.median(times[path, job]):.0f} ms" for path in ("eager", "sdpa", "tilelang")]
        gains = [ratio(times[path, job], times["tilelang", job]) for path in ("eager", "sdpa")]
        print(f"| {job} | {' | '.join(medians)} | {gains[0]:.2f}, {gains[1]:.2f} |")
        missed += [job] * (min(gains) < LEAST_SPEED_UP.get(job, 0))
    verifying = ratio(times["tilelang", VERIFY], times["tilelang", DECODE])
    bandwidth = STREAMED_BYTES / statistics.median(times["memory", "stream"]) / 1e9
    share = ratio(times["memory", "stream"], times["tilelang", DECODE]) * weight_bytes / STREAMED_BYTES
    print(f"\nVerifying {VERIFIED} tokens costs {verifying:.2f} times one.")
    print(f"Decoding reads {weight_bytes / 1e6:.0f} MB a token, at {share:.0%} of a plain sum's {bandwidth:.1f} GB/s.")
    return missed + [VERIFY] * (verifying > MOST_FOR_VERIFYING)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()

    def load(attention):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation=attention)
        return model.to(options.device)

    models = {"eager": load("eager"), "sdpa": load("sdpa"), "tilelang": accelerate(load("eager"))}
    ids = torch.arange(PROMPT + VERIFIED, device=options.device)[None]
    works = {(path, job): work for path, model in models.items() for job, work in jobs(model, ids).items()}
    works["memory", "stream"] = (torch.ones(STREAMED_BYTES // 4, device=options.device).sum, 1)
    layers = [module for module in models["tilelang"].modules() if hasattr(module, "packed")]
    weight_bytes = sum(layer.packed.weights.nbytes for layer in layers)

    missed = {}
    for threads in (1, 2) if options.device == "cpu" else (1,):
        torch.set_num_threads(threads)
        where = f"{processor()}, threads: {threads}" if options.device == "cpu" else torch.cuda.get_device_name()
        print(f"\n{where}\n")
        missed[threads] = show(take_turns(works, options.turns, options.device), weight_bytes)
    print(f"\nMissed on one thread: {', '.join(missed[1]) or 'none'}")
    return bool(missed[1])


if __name__ == "__main__":
    sys.exit(main())
