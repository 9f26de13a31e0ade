"""What a whole headless report costs beside the model loads and forward passes in it.

Usage: python benchmarks/overhead.py [-p KEY VALUE]...
It runs the torch notebook with an empty cache. Importing torch and transformers once counts as part of loading.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

TARGET, SHORTEST = 1.25, 120


def main():
    with tempfile.TemporaryDirectory() as folder:
        log, search = Path(folder, "log"), [str(Path(__file__).with_name("stopwatch")), os.environ.get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "PARITY_CACHE": f"{folder}/cache",
            "STOPWATCH_LOG": str(log),
        }
        command = [sys.executable, "-m", "parity_lib", "run", "torch", "--out", f"{folder}/report", *sys.argv[1:]]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        whole = time.perf_counter() - start
        spent = pd.read_csv(log, sep=" ", names=["kind", "seconds"]).groupby("kind")["seconds"]
    loads, passes = spent.first()["imports"] + spent.sum()["loads"], spent.sum()["passes"]
    ratio = whole / (loads + passes)
    print(
        f"a whole report: {whole:.0f} s, which is {ratio:.2f} times its loads ({loads:.0f} s) and forward passes "
        f"({passes:.0f} s); the target is at most {TARGET}, on a run of {SHORTEST} s or more"
    )
    return bool(whole >= SHORTEST and ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
