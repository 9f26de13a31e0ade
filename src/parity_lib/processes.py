"""Other programs, such as servers: starting one so that it cannot outlive its use, and finding it a port."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from parity_lib.errors import ParityError

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 15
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
