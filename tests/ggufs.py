"""GGUF files of the tiny models, for a real llama.cpp."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

needs_llama_cpp = pytest.mark.skipif(
    shutil.which("llama-server") is None,
    reason="llama-server is not on PATH; install conda-forge's llama.cpp to run the tests of a live llama.cpp",
)

convert = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "to_gguf.py"))["convert"]
"""`convert(folder, path, dtype="float32", edit=lambda writer: None)` returns the path as text."""


def quantize(source, path, kind="Q4_0", head=None):
    options = ["--output-tensor-type", head] if head else []
    subprocess.run(["llama-quantize", *options, str(source), str(path), kind, "1"], check=True, capture_output=True)
    return str(path)
