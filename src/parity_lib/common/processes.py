"""Other programs, such as servers: starting one so that it cannot outlive its use, and finding it a port."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 15
POLL_SECONDS = 0.1
PR_SET_PDEATHSIG = 1


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with this block, and its children with it. On Linux it also ends if this one is killed.

    It gets no shell, and `python` is this interpreter. The options are those of `Popen`.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    try:
        process = subprocess.Popen(
            [sys.executable if command[0] == "python" else command[0], *command[1:]],
            start_new_session=True,
            preexec_fn=None if prctl is None else lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            **options,
        )
    except OSError as error:
        raise ParityError(f'cannot start "{command[0]}": {error.strerror}; is it installed, and on PATH?') from None
    try:
        yield process
    finally:
        try:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def claim_port(host: str = LOOPBACK, port: int = 0) -> int:
    """A port that nothing listens on: this one or, for 0, any."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise ParityError(
            f"cannot listen on {host}:{port} ({reason}); parity never stops another process, so choose another --port"
        ) from None


def status_of(url: str) -> int | None:
    """The status of a local server's answer, or None if it gives none."""
    import requests

    with requests.Session() as session, suppress(requests.RequestException):
        session.trust_env = False  # a proxy has no part in this
        return session.get(url, timeout=5, allow_redirects=False).status_code
    return None


@contextmanager
def started(
    name: str, command: Sequence[str], is_ready: Callable[[], bool], seconds: float, **options: Any
) -> Iterator[None]:
    """A server that runs for as long as this block, which begins once it is ready."""
    with tempfile.TemporaryFile() as log, running(command, stdout=log, stderr=log, **options) as process:
        deadline = time.monotonic() + seconds
        while not is_ready() or process.poll() is not None:
            if process.poll() is not None:
                raise ParityError(f"{name} exited with status {process.returncode} as it started: {complaint(log)}")
            if time.monotonic() > deadline:
                raise ParityError(f"{name} was not ready after {seconds:.0f} s: {complaint(log)}")
            time.sleep(POLL_SECONDS)
        yield


def complaint(log: IO[bytes]) -> str:
    """The first and the last line that speak of an error: one is the cause, and the other may only echo it."""
    log.seek(0)
    lines = [" ".join(line.split()) for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower() or "error loading" in line] or lines[-1:]
    return foreign(" … ".join(dict.fromkeys(line[-300:] for line in errors[:1] + errors[-1:]))) or "it printed nothing"
