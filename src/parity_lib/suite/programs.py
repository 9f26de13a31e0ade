"""The programs that an entry runs around its notebook: those that prepare its files, and its server."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Any

import requests

from parity_lib.errors import ParityError

PORT = "{port}"
LOOPBACK = "127.0.0.1"
SIGNS_OF_LIFE = ("/health", "/v1/models")
SECONDS_TO_START = 900
SECONDS_TO_STOP = 20
LAST_LINES = 5


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A program without a shell, in a process group that ends with the block. `python` is this interpreter."""
    program = sys.executable if command[0] == "python" else command[0]
    try:
        options = {"stdin": subprocess.DEVNULL} | options
        process = subprocess.Popen([program, *command[1:]], start_new_session=True, **options)
    except OSError as error:
        raise ParityError(f'cannot start "{command[0]}": {error.strerror}; is it installed, and on PATH?') from None
    try:
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(SECONDS_TO_STOP)


def prepare(command: Sequence[str]) -> None:
    print(shlex.join(command), file=sys.stderr, flush=True)
    with TemporaryFile() as log, running(command, stdout=log, stderr=log) as process:
        if process.wait():
            raise _failure(command, f"exited with status {process.returncode}", log)


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int | None]:
    """Start the server on a free port, and give the port once it answers."""
    if not command:
        yield None
        return
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [word.replace(PORT, str(port)) for word in command]
    print(shlex.join(command), file=sys.stderr, flush=True)
    with TemporaryFile() as log, running(command, stdout=log, stderr=log) as process:
        deadline = time.monotonic() + SECONDS_TO_START
        while not _answers(port) or process.poll() is not None:
            if process.poll() is not None:
                raise _failure(command, f"exited with status {process.returncode} before it answered", log)
            if time.monotonic() > deadline:
                raise _failure(command, f"did not answer on {' or '.join(SIGNS_OF_LIFE)} in {SECONDS_TO_START} s", log)
            time.sleep(0.2)
        yield port


def _answers(port: int) -> bool:
    """A server that is still loading says 503; one that wants a key is ready."""
    with requests.Session() as session, suppress(requests.RequestException):
        session.trust_env = False  # no proxy
        for path in SIGNS_OF_LIFE:
            status = session.get(f"http://{LOOPBACK}:{port}{path}", timeout=5, allow_redirects=False).status_code
            if status != 404:
                return status < 500
    return False


def _failure(command: Sequence[str], what: str, log: IO[bytes]) -> ParityError:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
    lines = log.read().decode(errors="replace").strip().splitlines()[-LAST_LINES:]
    return ParityError("\n  ".join([f'"{shlex.join(command)}" {what}', *lines]))
