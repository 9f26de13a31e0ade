"""What a whole headless report costs beside the model loads and forward passes in it.

Usage: python benchmarks/overhead.py [-p KEY VALUE]...
It runs the torch notebook with an empty cache. Importing torch and transformers once counts as part of loading, and
the passes include the turns that time the two paths.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

TARGET, SHORTEST = 1.25, 120
RUNS = ([], ["-p", "workload", "questions"])
"""The second is for a machine that finishes the first too soon."""


def measure(arguments):
    with tempfile.TemporaryDirectory() as folder:
        log, search = Path(folder, "log"), [str(Path(__file__).with_name("stopwatch")), os.environ.get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "PARITY_CACHE": f"{folder}/cache",
            "STOPWATCH_LOG": str(log),
        }
        command = [sys.executable, "-m", "parity_lib", "run", "torch", "--out", f"{folder}/report", *arguments]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        whole = time.perf_counter() - start
        spent = pd.read_csv(log, sep=" ", names=["kind", "seconds"]).groupby("kind")["seconds"]
    return whole, spent.first()["imports"] + spent.sum()["loads"], spent.sum()["passes"]


def main():
    for arguments in [sys.argv[1:]] if sys.argv[1:] else RUNS:
        whole, loads, passes = measure(arguments)
        if whole >= SHORTEST:
            break
    ratio = whole / (loads + passes)
    print(
        f"a whole report: {whole:.0f} s, which is {ratio:.2f} times its loads ({loads:.0f} s) and forward passes "
        f"({passes:.0f} s); the target is at most {TARGET}, on a run of {SHORTEST} s or more"
    )
    return bool(whole < SHORTEST or ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
