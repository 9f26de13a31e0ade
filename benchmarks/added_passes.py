"""Score the added passes: by their false alarms, by how often they meet a rare fault, and by their time.

Usage: python benchmarks/added_passes.py {alarms,race,time} [--runs N] [--first SEED] [--model MODEL]

alarms: whole default checks of honest paths, each on a new tiny model and with a new seed.
race: the same check of an engine that fails in one batched step of 200, in one precision and with hidden blocks.
time: the seconds of a default `parity run torch` from an empty cache, and of the same run as a quick check.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import transformers

import parity_lib as parity
from parity_lib.common.defaults import DEFAULT_MODEL
from parity_lib.faults import tiny
from parity_lib.faults.registry import faults
from parity_lib.faults.site import stock
from parity_lib.passes import decode, forward
from parity_lib.techniques.coverage.faults import Race
from parity_lib.techniques.coverage.passes import long_answers

SIZES = tiny.DECODER | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
UNTRAINED = SIZES | {"initializer_range": 0.15, "tie_word_embeddings": False}
MODELS = {
    "trained Llama": (transformers.LlamaConfig(**SIZES), 60),
    "untrained Llama": (transformers.LlamaConfig(**UNTRAINED), 0),
    "trained mixture": (transformers.MixtralConfig(**SIZES | {"intermediate_size": 48}, num_local_experts=6), 40),
    "untrained Mistral, window 512": (transformers.MistralConfig(**UNTRAINED, sliding_window=512), 0),
    "trained Qwen3": (transformers.Qwen3Config(**SIZES, head_dim=16), 60),
}
PATHS = ("torch+eager", "batching_engine", "sums_reversed", "mlx")
MOST_DIFFERENT, MOST_INCONCLUSIVE, MET, MOST_SECONDS = 0.01, 0.03, 0.9, 300


def build(name, seed, folder):
    torch.manual_seed(seed)
    (config, steps), words = MODELS[name], tiny.tokenizer()
    tiny.save(tiny.train(transformers.AutoModelForCausalLM.from_config(config), words, steps), words, Path(folder))
    tiny.edit_json(Path(folder) / "config.json", rope_theta=config.rope_parameters["rope_theta"])
    return folder


def alarms(options):
    verdicts = Counter()
    for seed in range(options.first, options.first + options.runs):
        name, path = list(MODELS)[seed % len(MODELS)], PATHS[seed % len(PATHS)]
        # mlx-lm has no window for Mistral, nor a mixture in 16 bits on a CPU. The batching engine has no window either.
        path = "torch+eager" if "window" in name and path in ("mlx", "batching_engine") else path
        dtype = "float32" if (path, name) == ("mlx", "trained mixture") else "bfloat16"
        with tempfile.TemporaryDirectory() as folder:
            candidate = faults()[path].candidate() if path in faults() else path
            result = parity.check(model=build(name, seed, folder), candidate=candidate, dtype=dtype, seed=seed)
        verdicts[result.verdict] += 1
        print(f"| {seed} | {name} | {path} | {result.verdict} |", "" if result else result.sentence, flush=True)
    print(dict(verdicts))
    most = {"different": MOST_DIFFERENT, "inconclusive": MOST_INCONCLUSIVE}
    return all(verdicts[verdict] <= share * options.runs for verdict, share in most.items())


def race(options):
    def candidate(model, dtype):
        engine = Race(stock(model, dtype))
        engine.chance = random.Random(seed)
        return engine

    caught, given = 0, {"workload": "quick", "quick": False, "dtype": "float32", "blocks": False, "diagnose": False}
    with tempfile.TemporaryDirectory() as folder:
        model, passes = build("trained Llama", 0, folder), [forward(), decode(), long_answers()]
        for seed in range(options.first, options.first + options.runs):
            caught += (
                parity.check(model=model, candidate=candidate, seed=seed, passes=passes, **given).verdict == "different"
            )
    print(f"The long answers alone caught it in {caught} of {options.runs} runs")
    return caught >= MET * options.runs - 2 * (MET * (1 - MET) * options.runs) ** 0.5


def seconds(options):
    found = {}
    for quick in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            given = ["-p", "model", options.model, "-p", "quick", str(quick), "--out", f"{folder}/report"]
            command, start = [sys.executable, "-m", "parity_lib", "run", "torch", *given], time.perf_counter()
            subprocess.run(command, env=os.environ | {"PARITY_CACHE": folder}, check=True, capture_output=True)
            found[quick] = time.perf_counter() - start
    print(f"{found[False]:.0f} s: {found[False] / found[True]:.2f} times the {found[True]:.0f} s of a quick check")
    return found[False] <= MOST_SECONDS


def main():
    parts = {"alarms": alarms, "race": race, "time": seconds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="?", default="time")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    return not parts[options.part](options)


if __name__ == "__main__":
    sys.exit(main())
