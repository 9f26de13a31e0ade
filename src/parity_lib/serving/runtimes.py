"""The servers that run on this machine: the command of each, and starting and stopping one."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from parity_lib.engines.spec import require_extra
from parity_lib.errors import ParityError
from parity_lib.fingerprints import PACKAGE
from parity_lib.precision import Precision
from parity_lib.privacy import foreign
from parity_lib.processes import LOOPBACK, claim_port, running, status_of
from parity_lib.serving import variables

PROGRAMS = {"vllm": "vllm", "llama.cpp": "llama-server"}
MTP_CONFIG = json.dumps({"method": "mtp", "num_speculative_tokens": 1}, separators=(",", ":"))
ONE_MACHINE = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
"""vLLM's workers would otherwise listen on the machine's public address."""
START_SECONDS, POLL_SECONDS = 900, 0.1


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

    @property
    def url(self) -> str:
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def command(self) -> list[str]:
        own = {"vllm": _vllm, "llama.cpp": _llama_cpp, "mlx": _mlx}[self.runtime](self)
        return [*own, "--host", self.host, "--port", str(self.port)]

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
    return command + ["--trust-remote-code"] * launch.trust_remote_code


def _llama_cpp(launch: Launch) -> list[str]:
    command = [_program("llama.cpp"), "--model", str(launch.model), "--alias", launch.name, "--offline", "--no-webui"]
    if launch.dtype == "float32":  # its cache and its flash attention are float16
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command += ["--ctx-size", str(launch.context)] if launch.context else []
    return command + (["--spec-type", "draft-mtp", "--spec-draft-n-max", "1"] if launch.mtp else [])


def _mlx(launch: Launch) -> list[str]:
    if launch.mtp:
        raise ParityError("mlx-lm drops the MTP head when it loads a model, so it cannot run with MTP on")
    command = [sys.executable, "-P", "-m", "parity_lib.engines.mlx_lm_server", "--model", str(launch.model)]
    command += ["--dtype", launch.dtype, f"--name={launch.name}", *["--cpu"] * launch.on_cpu]
    command += ["--max-model-len", str(launch.context)] if launch.context else []
    return command + ["--trust-remote-code"] * launch.trust_remote_code


def find_program(runtime: str) -> str | None:
    """On PATH, or else in parity's own environment."""
    found = shutil.which(PROGRAMS[runtime]) or shutil.which(PROGRAMS[runtime], path=Path(sys.executable).parent)
    return found and str(Path(found).absolute())


def _program(runtime: str) -> str:
    return find_program(runtime) or PROGRAMS[runtime]


def require_runtime(runtime: str) -> None:
    if runtime not in PROGRAMS:
        require_extra(runtime)
    elif find_program(runtime) is None:
        raise ParityError(f"{PROGRAMS[runtime]} is not on PATH; install {runtime}, or add its folder to PATH")


def start(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None = None
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Away from the working directory, from which llama.cpp would load a backend."""
    return running(command, env=environment, cwd="/", stdout=log, stderr=log)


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
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile() as log, start([*launch.command(), *extra], launch.environment(), log) as process:
        while not is_ready(launch.url):
            if process.poll() is not None:
                raise ParityError(f"{runtime} exited with status {process.returncode} as it started: {_complaint(log)}")
            if time.monotonic() > deadline:
                raise ParityError(f"{runtime} was not ready after {timeout:.0f} s: {_complaint(log)}")
            time.sleep(POLL_SECONDS)
        yield launch.url


def _complaint(log: IO[bytes]) -> str:
    """The first and the last line that speak of an error: one is the cause, and the other may only echo it."""
    log.seek(0)
    lines = [" ".join(line.split()) for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower() or "error loading" in line] or lines[-1:]
    return foreign(" … ".join(dict.fromkeys(line[-300:] for line in errors[:1] + errors[-1:]))) or "it printed nothing"
