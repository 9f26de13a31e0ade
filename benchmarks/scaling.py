"""Time and peak memory of a report, on some cases and on ten times as many.

Usage: python benchmarks/scaling.py [--model MODEL] [--cases N]
Each run is a whole report with an empty cache. Memory is the largest sum of the resident sizes of parity's processes.
By default the model has SmolLM2's vocabulary and two small random layers, so that its own cost hides none of parity's.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from parity_lib import load_workload
from parity_lib.common.defaults import DEFAULT_MODEL

FACTOR, MOST_TIME, MOST_MEMORY = 10, 11, 1.2
WORDS_IN_A_CASE = 16


def small_model(folder):
    config = AutoConfig.from_pretrained(DEFAULT_MODEL, num_hidden_layers=2, hidden_size=72, intermediate_size=128)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    return folder


def cases(count):
    """Distinct prompts of one size, so that no prefix is shared and each case is as much work as another."""
    words = sorted({word for case in load_workload("questions").cases for word in case.text.split() if word.isascii()})
    rng = random.Random(0)
    return [{"prompt": " ".join(rng.choices(words, k=WORDS_IN_A_CASE))} for _ in range(count)]


def held(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total


def run(model, count):
    with tempfile.TemporaryDirectory() as folder:
        workload = Path(folder, "cases.json")
        workload.write_text(json.dumps(cases(count)))
        start, peak = time.perf_counter(), 0
        given = {"model": model, "workload": workload, "dtype": "float32", "max_tokens": 2, "out": f"{folder}/report"}
        command = [sys.executable, "-m", "parity_lib", "run", "torch"]
        command += [str(word) for pair in given.items() for word in ("-p", *pair)]
        process = psutil.Popen(command, env=os.environ | {"PARITY_CACHE": f"{folder}/cache"}, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, held(process))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--cases", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or small_model(folder)
        few, many = (run(model, count) for count in (options.cases, FACTOR * options.cases))
    seconds, memory = many[0] / few[0], many[1] / few[1]
    print(
        f"{FACTOR * options.cases} cases against {options.cases}: {seconds:.1f} times the time ({many[0]:.0f} s; the "
        f"target is at most {MOST_TIME}) and {memory:.2f} times the peak memory ({many[1] / 1e9:.2f} GB; at most "
        f"{MOST_MEMORY})"
    )
    return seconds > MOST_TIME or memory > MOST_MEMORY


if __name__ == "__main__":
    sys.exit(main())
