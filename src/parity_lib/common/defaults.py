"""Defaults and choices that the command line shows."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CANDIDATE = "torch+eager"
DEFAULT_REFERENCE = "torch"
FEWEST_CASES = 8
"""Independent ones, for a verdict of equivalent. A built-in workload has as many."""
SERVED_RUNTIMES = ("vllm", "llama.cpp", "mlx", "tenstorrent")
