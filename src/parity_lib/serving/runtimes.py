"""The servers that run on this machine: the command of each, and starting and stopping one."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import PACKAGE
from parity_lib.common.precision import Precision
from parity_lib.common.processes import LOOPBACK, claim_port, started, status_of
from parity_lib.core.plugins import engines
from parity_lib.serving import variables
from parity_lib.serving.launch_options import arguments

PROGRAMS = {"vllm": "vllm", "llama.cpp": "llama-server"}
MTP_CONFIG = json.dumps({"method": "mtp", "num_speculative_tokens": 1}, separators=(",", ":"))
ONE_MACHINE = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
"""vLLM's workers would otherwise listen on the machine's public address."""
START_SECONDS, POLL_SECONDS = 900, 0.1
AWAY = "/"
"""Where a server is started. From the working directory, llama.cpp would load a backend."""


@dataclass(frozen=True)
class Launch:
    runtime: str
    """vllm, llama.cpp or mlx."""
    model: Path
    """A checkpoint's folder or, for llama.cpp, a GGUF file."""
    dtype: Precision
    port: int
    host: str = LOOPBACK
    name: str = "model"
    mtp: bool = False
    context: int | None = None
    trust_remote_code: bool = False
    tuning: Mapping[str, str] = field(default_factory=dict)
    on_cpu: bool = False
    """For mlx. The others choose their device themselves."""
    options: Any = field(default_factory=dict)
    """As `launch_options.arguments` takes them."""

    @property
    def url(self) -> str:
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def command(self) -> list[str]:
        own = {"vllm": _vllm, "llama.cpp": _llama_cpp, "mlx": _mlx}[self.runtime](self)
        return [*own, *arguments(self.runtime, self.options), "--host", self.host, "--port", str(self.port)]

    def own_variables(self) -> dict[str, str]:
        found = variables.NO_TELEMETRY | dict(self.tuning)
        if self.runtime == "mlx" and not PACKAGE.parent.name.endswith("-packages"):
            found["PYTHONPATH"] = str(PACKAGE.parent)
        return found

    def environment(self) -> dict[str, str]:
        return (ONE_MACHINE if self.runtime == "vllm" else {}) | variables.inherited() | self.own_variables()


def _vllm(launch: Launch) -> list[str]:
    command = [_program("vllm"), "serve", str(launch.model), "--dtype", launch.dtype]
    command += [f"--served-model-name={launch.name}", "--enable-prompt-tokens-details"]
    command += ["--max-model-len", str(launch.context)] if launch.context else []
    command += ["--speculative-config", MTP_CONFIG] if launch.mtp else []
    return command + (["--trust-remote-code"] if launch.trust_remote_code else [])


def _llama_cpp(launch: Launch) -> list[str]:
    command = [_program("llama.cpp"), "--model", str(launch.model), "--alias", launch.name, "--offline", "--no-webui"]
    if launch.dtype == "float32":  # its cache and its flash attention are float16
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command += ["--ctx-size", str(launch.context)] if launch.context else []
    return command + (["--spec-type", "draft-mtp", "--spec-draft-n-max", "1"] if launch.mtp else [])


def _mlx(launch: Launch) -> list[str]:
    if launch.mtp:
        raise ParityError("mlx-lm drops the MTP head when it loads a model, so it cannot run with MTP on")
    command = [sys.executable, "-P", "-m", "parity_lib.engines.mlx.server", "--model", str(launch.model)]
    command += ["--dtype", launch.dtype, f"--name={launch.name}", *(["--cpu"] if launch.on_cpu else [])]
    command += ["--max-model-len", str(launch.context)] if launch.context else []
    return command + (["--trust-remote-code"] if launch.trust_remote_code else [])


def find_program(runtime: str) -> str | None:
    """On PATH, or else in parity's own environment."""
    found = shutil.which(PROGRAMS[runtime]) or shutil.which(PROGRAMS[runtime], path=Path(sys.executable).parent)
    return found and str(Path(found).absolute())


def _program(runtime: str) -> str:
    return find_program(runtime) or PROGRAMS[runtime]


def require_runtime(runtime: str) -> None:
    if runtime not in PROGRAMS:
        engines()[runtime].require()
    elif find_program(runtime) is None:
        raise ParityError(f"{PROGRAMS[runtime]} is not on PATH; install {runtime}, or add its folder to PATH")


def is_ready(url: str) -> bool:
    return status_of(f"{url}/health") == 200


@contextmanager
def temporary_server(
    runtime: str,
    model: str | Path,
    dtype: Precision = "float32",
    extra: Sequence[str] = (),
    timeout: float = START_SECONDS,
    **options: Any,
) -> Iterator[str]:
    """Yield the URL of a server on a free loopback port, once its model is loaded, and stop it afterwards.

    `options` are the other fields of `Launch`. `extra` is added to its command, and paths in it must be absolute.
    """
    require_runtime(runtime)
    options.setdefault("tuning", variables.tuning(runtime))
    launch = Launch(runtime, Path(model).expanduser().absolute(), dtype, claim_port(LOOPBACK), **options)
    command, environment = [*launch.command(), *extra], launch.environment()
    with started(runtime, command, lambda: is_ready(launch.url), timeout, env=environment, cwd=AWAY):
        yield launch.url
