"""The processor time of each notebook and command, as users call it, on a small and a large input.

Usage: python benchmarks/interfaces.py [--sizes small large] [NAME ...]
The model is a miniature, so that its own cost hides none of parity's. The yardsticks are plain_script.py and
plain_decoding.py on the same model and lengths. It needs llama.cpp's programs on PATH.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics

from clock import processor_seconds

import parity_lib as parity
from parity_lib.serving.runtimes import temporary_server

HERE = Path(__file__).absolute().parent
SIZES = {"small": 12, "large": 240}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}}
"""examples/to_gguf.py converts no other."""
CASES = "-p model model -p workload cases.jsonl"
COMMANDS = {
    "miniature": "miniature llama --seed 7 --out twin",
    "inputs": "inputs --model model --workload cases.jsonl --out dump",
    "record": "record torch --model model --workload cases.jsonl --out recorded",
    "torch": f"run torch {CASES}",
    "mlx": f"run mlx {CASES}",
    "tilelang": f"run tilelang {CASES}",
    "speculative": f"run speculative {CASES}",
    "cache": f"run cache {CASES}",
    "grammar": f"run grammar {CASES} -p grammar schema.json",
    "checkpoint": f"run checkpoint {CASES} -p export exported",
    "server": f"run server {CASES} -p dtype float32 -p candidate URL",
    "quantization": f"run quantization {CASES} -p candidates mlx+4bit",
    "faults": f"run faults {CASES} -p plants rope_base,eager_attention",
    "architectures": "run architectures -p architectures qwen3,gemma2 -p workload cases.jsonl",
    "compare": "run compare -p evidence outputs/torch",
    "verify": "verify outputs/torch",
    "diff": "diff outputs/torch outputs/mlx",
    "csv": "csv outputs/torch positions",
    "index": "index outputs",
    "doctor": "doctor",
}


def run(*arguments):
    done, seconds = processor_seconds(
        subprocess.run, [sys.executable, *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode not in (0, 1, 3) or "Traceback" in done.stderr:
        sys.exit(f"{arguments} failed: {done.stderr[-2000:]}")
    return seconds


def prepare(cases):
    """Returns the yardsticks' seconds. The prompts are passages of Python's reference manual."""
    words, rng = " ".join(topics.values()).split(), random.Random(cases)
    starts = rng.sample(range(len(words) - 40), cases)
    rows = ({"prompt": " ".join(words[start : start + rng.randint(3, 30)])} for start in starts)
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("schema.json").write_text('{"type": "object", "properties": {"answer": {"type": "string"}}}')
    settings = parity.Settings(
        model=parity.miniature("llama", "model", seed=7, changes=PLAIN_ROPE), workload="cases.jsonl"
    )
    lengths = [len(case.ids) for case in parity.tokenize(parity.choose_workload(settings), settings).cases]
    return [run(HERE / script, "model", *lengths) for script in ("plain_script.py", "plain_decoding.py")]


def timed(name):
    os.environ["PARITY_CACHE"] = tempfile.mkdtemp(dir=Path.cwd())
    if "URL" not in COMMANDS[name]:
        return run("-m", "parity_lib", *COMMANDS[name].split())
    subprocess.run([sys.executable, HERE.parent / "examples" / "to_gguf.py", "model", "model.gguf"], check=True)
    with temporary_server("llama.cpp", "model.gguf", extra=["--threads", "1"]) as url:
        return run("-m", "parity_lib", *COMMANDS[name].replace("URL", url).split())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sizes", nargs="+", default=list(SIZES))
    parser.add_argument("names", nargs="*", default=list(COMMANDS))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            plain, decoding = prepare(SIZES[size])
            print(f"{SIZES[size]} cases; the plain script takes {plain:.1f} s, and with decoding {decoding:.1f} s")
            for name in options.names:
                seconds = timed(name)
                print(
                    f"{name:<15}{seconds:6.1f} s {seconds / plain:6.2f} and {seconds / decoding:.2f} times", flush=True
                )


if __name__ == "__main__":
    main()
