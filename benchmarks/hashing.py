"""Time the gate's hashing beside `openssl dgst -sha256` on the same files, and watch its memory.

Usage: python benchmarks/hashing.py [--gigabytes N] [--turns N]

It exits with 1 if hashing runs at under 0.8 of openssl's speed, or if its memory grows with the files.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from parity_lib.common.digests import forget_digests
from parity_lib.runtime.hardware import processor
from parity_lib.serving.files import MANIFEST, PROOFS, Pins

SLOWEST, MOST_GROWTH = 0.8, 16e6
BLOCK = 2**20


def checkpoint(folder: Path, size: float, shards: int) -> list[Path]:
    """Random weights, with the records that let `parity serve` go as far as its command."""
    folder.mkdir()
    paths = [folder / f"model-{shard}.safetensors" for shard in range(shards)]
    for path in paths:
        block = os.urandom(BLOCK)
        with path.open("wb") as file:
            file.writelines(block for _ in range(max(1, round(size / shards / BLOCK))))
            os.fsync(file.fileno())
    manifest = json.dumps({"precision": "float32", "files": openssl(paths)}).encode()
    proof = {"runtime": "vllm", "precision": "float32", "exact_logits_equal": True, "tokens_compared": 1}
    proof |= {"runtime_environment": {"QWEN36_MTP": "0"}, "runtime_sources": {}}
    (folder / MANIFEST).write_bytes(manifest)
    (folder / PROOFS[False]).write_text(json.dumps(proof | {"manifest_sha256": hashlib.sha256(manifest).hexdigest()}))
    return paths


def openssl(paths: list[Path]) -> dict[str, str]:
    lines = subprocess.check_output(["openssl", "dgst", "-sha256", *paths], text=True).splitlines()
    return {path.name: line.split()[-1] for path, line in zip(paths, lines, strict=True)}


def hashing(paths: list[Path]) -> None:
    forget_digests()
    Pins.of(paths[0].parent)


def gate(paths: list[Path]) -> int:
    """Run the whole command, which refuses unless its digests are openssl's. Return its peak memory in bytes."""
    command = [sys.executable, "-m", "parity_lib", "serve", "--checkpoint", paths[0].parent, "--print-command"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit("the gate refused the files")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds(work, paths: list[Path]) -> float:
    start = time.perf_counter()
    work(paths)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    size, met = options.gigabytes * 1e9, True
    print(f"{processor()}, {os.cpu_count()} cores; {options.gigabytes:g} GB from the page cache, median of turns")
    for shards in (1, 4):
        with tempfile.TemporaryDirectory() as temporary:
            least = gate(checkpoint(Path(temporary, "small"), BLOCK, shards))
            paths = checkpoint(Path(temporary, "large"), size, shards)
            most = gate(paths)
            turns = [[seconds(work, paths) for work in (openssl, hashing, gate)] for _ in range(options.turns)]
        alone, whole = (statistics.median(turn[0] / turn[index] for turn in turns) for index in (1, 2))
        print(
            f"{shards} file(s): openssl {size / 1e6 / statistics.median(turn[0] for turn in turns):,.0f} MB/s; "
            f"hashing at {alone:.2f} of that, and the whole command at {whole:.2f}; "
            f"peak memory {most / 1e6:.0f} MB, and {least / 1e6:.0f} MB on a few megabytes"
        )
        met &= alone >= SLOWEST and most - least < MOST_GROWTH
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
