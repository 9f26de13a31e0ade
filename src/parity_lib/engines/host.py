"""Where a session runs: in a process of its own, so that no side can patch, taint or crash another."""

import atexit
import errno
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, cast

import cloudpickle
from safetensors import SafetensorError

from parity_lib.engines.session import Session
from parity_lib.engines.spec import LAYA, TORCH, EngineSpec, parse_engine
from parity_lib.errors import EngineError, ParityError
from parity_lib.fingerprints import PACKAGE

QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
STOCK = (TORCH, LAYA, parse_engine("torch+eager"), parse_engine("torch+sdpa"))
"""The engines that change nothing in their process."""
# Collecting garbage as often as Python would takes a quarter of the time of importing torch and transformers.
SERVE = (
    "import gc, sys; gc.set_threshold(100_000); "
    "from parity_lib.engines.host import serve; serve(int(sys.argv[1]), sys.argv[2:])"
)


class _Host:
    """Passes method calls on to a `Session`, and turns whatever goes wrong there into one message."""

    def __init__(self, role: str, owns_process: bool = False) -> None:
        self.role = role
        self.session = Session(owns_process)

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self.call(method, arguments)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self.session, method)(*arguments)
        except ParityError as error:
            raise type(error)(f"{self.role}: {error}") from None
        except (Exception, SystemExit) as error:
            # A disk that is full is not the engine's failure, and must not pass for "cannot run in float32".
            no_room = isinstance(error, SafetensorError) or getattr(error, "errno", None) in NO_ROOM
            raise (ParityError if no_room else EngineError)(f"{self.role}: {_describe(error)}") from error

    def close(self) -> None:
        self.session.unload()


class _Process(_Host):
    def __init__(self, role: str) -> None:
        self.role = role
        self.pipe, theirs = Pipe()
        with theirs:
            # -P: a torch.py in the working directory must not stand in for torch.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVE, str(theirs.fileno()), *filter(None, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=QUIET | dict(os.environ),
                start_new_session=True,
            )

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        request = cloudpickle.dumps((self.role, method, arguments))
        try:
            self.pipe.send_bytes(request)
            result = self.pipe.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = "; it may have run out of memory" if status == -signal.SIGKILL else ""
            raise ParityError(f"{self.role}: its process {how}{hint}") from None
        except BaseException:  # after an interrupt, its next answer would be to this question
            self.close()
            raise
        if isinstance(result, ParityError):
            raise result
        return result

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.pipe.close()
        try:
            self.process.wait(timeout=0.5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


_idle: list[_Process] = []
"""A process that has run nothing but stock transformers or laya, kept to save its start-up time."""


@contextmanager
def open_session(engine: EngineSpec, role: str) -> Iterator[Session]:
    """A session for this engine. Only a candidate that is a live Python function runs in the caller's process."""
    clean = engine in STOCK
    host: _Host
    if clean and _idle and (host := _idle.pop()).alive:
        host.role = role
    else:
        host = _Host(role) if callable(engine.function) and role == "candidate" else _Process(role)
    try:
        yield cast(Session, host)
    finally:
        if clean and isinstance(host, _Process) and host.alive and not _idle:
            host.unload()
            _idle.append(host)
        else:
            host.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _describe(error: BaseException) -> str:
    """The exception in one line, with the last place in the user's own code that it passed through."""
    libraries = ("site-packages", str(PACKAGE), sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    message = " ".join(str(error).split())
    if "trust_remote_code" in message:
        return "this model needs code of its own to run; if you trust it, set trust_remote_code to true"
    if "GatherMM" in message and "float32" in message:
        return (
            "on a CPU, MLX runs a mixture of experts only in float32; set dtype to float32 (a function of your own "
            "must cast its model to it), or run on a GPU"
        )
    return f"{type(error).__name__}: {message}{where}"


def serve(descriptor: int, search_path: list[str]) -> None:
    """The main loop of a session's process."""
    sys.path += [entry for entry in search_path if entry not in sys.path]
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    pipe, host = Connection(descriptor), _Host("", owns_process=True)
    while True:
        try:
            host.role, method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = host.call(method, arguments)
        except ParityError as error:
            result = error
        sys.stdout.flush()
        pipe.send(result)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
