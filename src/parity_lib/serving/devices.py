"""The kind of device that a runtime would run on here: cpu, cuda, metal, rocm, vulkan and so on."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from parity_lib.serving import variables
from parity_lib.serving.builds import installed_build
from parity_lib.serving.runtimes import find_program

ASK_MLX = (
    "import mlx.core as mx; "
    "print('cpu' if mx.default_device() == mx.cpu else 'metal' if mx.metal.is_available() else 'cuda')"
)
ASK_SECONDS = 120
SPELLINGS = {"mps": "metal", "mtl": "metal", "hip": "rocm"}
DRIVERS = {"/dev/nvidiactl": "cuda", "/dev/dxg": "cuda", "/dev/kfd": "rocm"}


def device_kind(runtime: str, tuning: Mapping[str, str], on_cpu: bool) -> str | None:
    """As seen from a server's environment. None if that cannot be told. Only mlx can be held `on_cpu`."""
    environment = variables.inherited() | variables.NO_TELEMETRY | dict(tuning)
    if runtime == "mlx":
        return "cpu" if on_cpu else _output([sys.executable, "-P", "-c", ASK_MLX], environment)
    if runtime == "llama.cpp" and (program := find_program(runtime)):
        listing = _output([program, "--list-devices"], environment)
        return None if listing is None else kinds_listed(listing)
    return _of_vllm() if runtime == "vllm" else None


def kinds_listed(listing: str) -> str:
    """llama.cpp names a device by its backend and a number, as in CUDA0. BLAS is the CPU."""
    names = {name.lower() for name in re.findall(r"^\s+([A-Za-z]+)\d*: ", listing, re.MULTILINE)}
    return "+".join(sorted({SPELLINGS.get(name, name) for name in names} - {"blas", "cpu"})) or "cpu"


def _of_vllm() -> str:
    """A build of vLLM is for one kind, and never falls back to the CPU. Importing it to ask would take long."""
    build = installed_build("vllm") or {}
    if any("cpu" in name + version for name, version in build.items() if name.startswith("vllm")):
        return "cpu"
    found = (kind for path, kind in DRIVERS.items() if Path(path).exists())
    return "cpu" if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else next(found, "cpu")


def _output(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    try:
        done = subprocess.run(
            command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=ASK_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
