"""Peak private memory, disk and time of whole reports that are large in one way or another.

Usage: python benchmarks/memory.py [PART ...]
  streamed  SmolLM2-1.7B-Instruct with memory_gb=3
  long      one case of 10,000 tokens on a tiny model
  wide      4,000 tokens on a tiny model with 250,000 words
  large     random weights of 8B parameters, honest and with a fault; it needs 17 GB of disk, and is not run by default
Each part starts with an empty cache. Memory is the largest sum over parity's processes, without mapped files.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from parity_lib import load_workload
from parity_lib.common.defaults import DEFAULT_MODEL

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LARGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
SHORT_CASES = 8


def random_model(folder, **sizes):
    """In bfloat16, written a tensor at a time. The tokenizer is SmolLM2's, and uses only the first rows."""
    config = LlamaConfig(**sizes, max_position_embeddings=16384, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()}
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    torch.manual_seed(0)
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        values = torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else torch.ones(shape)
        save_file({name: values.bfloat16()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def with_other_rope(source, folder):
    folder.mkdir()
    for file in source.iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((source / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def workload(folder, tokens):
    """One case of about this many tokens, and enough short ones for a verdict."""
    tokenizer, texts = (
        AutoTokenizer.from_pretrained(DEFAULT_MODEL),
        [case.text for case in load_workload("sample").cases],
    )
    long = tokenizer.decode(tokenizer.encode(" ".join(texts * 20), verbose=False)[:tokens])
    short = [{"prompt": text[:60]} for text in texts[1 : SHORT_CASES + 1]]
    (folder / "cases.json").write_text(json.dumps([{"prompt": long, "decode": False}, *short]))
    return folder / "cases.json"


def private(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            held = each.memory_info()
            total += held.rss - getattr(held, "shared", 0)
    return total


def disk(folder):
    """A file that has two names counts once."""
    sizes = {}
    with contextlib.suppress(OSError):
        for found in map(Path.stat, folder.rglob("*")):
            sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def run(name, folder, expect, most_memory, most_disk=float("inf"), **given):
    """Whether the report has this verdict, within these gigabytes."""
    cache, out = folder / "cache", folder / name
    command = [sys.executable, "-m", "parity_lib", "run", "torch", "--out", str(out)]
    command += [str(word) for pair in given.items() for word in ("-p", *pair)]
    start, memory, scratch = time.perf_counter(), 0, 0
    process = psutil.Popen(command, env=os.environ | {"PARITY_CACHE": str(cache)})
    while process.poll() is None:
        memory, scratch = max(memory, private(process) / 1e9), max(scratch, disk(cache) / 1e9)
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(0.2)
    verdict = json.loads((out / "verdict.json").read_text())["verdict"] if out.exists() else "no verdict"
    met = verdict in expect and memory < most_memory and scratch < most_disk
    figures = f"{memory:.2f} GB of memory (target {most_memory}), {scratch:.2f} GB of disk"
    print(f"{name}: {verdict}, {time.perf_counter() - start:.0f} s, {figures}{'' if met else '; MISSED'}", flush=True)
    return met


def streamed(folder):
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    return run("streamed", folder, "equivalent", 3.5, model=model, workload="quick", memory_gb=3, max_tokens=8)


def long(folder):
    model = random_model(folder / "model", **TINY, vocab_size=49152)
    return run("long", folder, "identical", 2.5, model=model, candidate="torch", workload=workload(folder, 10_000))


def wide(folder):
    model = random_model(folder / "model", **TINY, vocab_size=250_000)
    return run(
        "wide", folder, "identical", 3, 1, model=model, candidate="torch", workload=workload(folder, 4000), max_tokens=2
    )


def large(folder):
    model = random_model(folder / "model", **LARGE, num_key_value_heads=8, vocab_size=151_936)
    given = {"model": model, "workload": workload(folder, 40), "max_tokens": 6, "diagnose": False}
    faulty = with_other_rope(model, folder / "faulty")
    honest = run("honest", folder, "equivalent", 20, **given)
    return run("fault", folder, "different", 20, **given, candidate_model=faulty) and honest


def main():
    parts = {part.__name__: part for part in (streamed, long, wide, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    met = []
    for name in parser.parse_args().parts or ["streamed", "long", "wide"]:
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[name](Path(folder)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
