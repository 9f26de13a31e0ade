"""Time and peak memory of a whole check, on some cases and on ten times as many.

Usage: python benchmarks/scaling.py [--model MODEL] [--cases N]
Each run has an empty cache. Memory is the largest sum, over parity's processes, of what they hold that no file backs.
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

from parity_lib import load_workload
from parity_lib.settings import DEFAULT_MODEL

FACTOR, MOST_TIME, MOST_MEMORY = 10, 11, 1.2
WORDS_IN_A_CASE = 16
CHECK = """import sys, parity_lib
parity_lib.check(model=sys.argv[1], workload=sys.argv[2], out=sys.argv[3], dtype="float32", max_tokens=2)"""


def cases(count):
    """Distinct prompts of one size, so that no prefix is shared and each case is as much work as another."""
    words = sorted({word for case in load_workload("questions").cases for word in case.text.split() if word.isascii()})
    rng = random.Random(0)
    return [{"prompt": " ".join(rng.choices(words, k=WORDS_IN_A_CASE))} for _ in range(count)]


def held(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            memory = each.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def run(model, count):
    with tempfile.TemporaryDirectory() as folder:
        workload = Path(folder, "cases.json")
        workload.write_text(json.dumps(cases(count)))
        start, peak = time.perf_counter(), 0
        command = [sys.executable, "-c", CHECK, model, workload, f"{folder}/report"]
        process = psutil.Popen(command, env=os.environ | {"PARITY_CACHE": f"{folder}/cache"})
        while process.poll() is None:
            peak = max(peak, held(process))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", type=int, default=8)
    options = parser.parse_args()
    few, many = (run(options.model, count) for count in (options.cases, FACTOR * options.cases))
    seconds, memory = many[0] / few[0], many[1] / few[1]
    print(
        f"{FACTOR * options.cases} cases against {options.cases}: {seconds:.1f} times the time ({many[0]:.0f} s; the "
        f"target is at most {MOST_TIME}) and {memory:.2f} times the peak memory ({many[1] / 1e9:.2f} GB; at most "
        f"{MOST_MEMORY})"
    )
    return seconds > MOST_TIME or memory > MOST_MEMORY


if __name__ == "__main__":
    sys.exit(main())
