"""The programs that an entry runs around its notebook: those that prepare its files, and its server."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

from parity_lib.errors import ParityError
from parity_lib.privacy import foreign, public_name
from parity_lib.processes import LOOPBACK, claim_port, running, status_of

PORT = "{port}"
SIGNS_OF_LIFE = ("/health", "/v1/models")
SECONDS_TO_START = 900
LAST_LINES = 5


def prepare(command: Sequence[str]) -> None:
    _announce(command)
    with TemporaryFile() as log, running(command, stdout=log, stderr=log) as process:
        if process.wait():
            raise _failure(command, f"exited with status {process.returncode}", log)


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int | None]:
    """Start the server on a free port, and give the port once it answers."""
    if not command:
        yield None
        return
    port = claim_port()
    command = [word.replace(PORT, str(port)) for word in command]
    _announce(command)
    with TemporaryFile() as log, running(command, stdout=log, stderr=log) as process:
        deadline = time.monotonic() + SECONDS_TO_START
        while not _answers(port) or process.poll() is not None:
            if process.poll() is not None:
                raise _failure(command, f"exited with status {process.returncode} before it answered", log)
            if time.monotonic() > deadline:
                raise _failure(command, f"did not answer on {' or '.join(SIGNS_OF_LIFE)} in {SECONDS_TO_START} s", log)
            time.sleep(0.2)
        yield port


def _announce(command: Sequence[str]) -> None:
    """Without its arguments: a CI log is often public, and they may hold a key."""
    print(f"starting {public_name(command[0])}", file=sys.stderr, flush=True)


def _answers(port: int) -> bool:
    """A server that is still loading says 503; one that wants a key is ready."""
    statuses = (status_of(f"http://{LOOPBACK}:{port}{path}") for path in SIGNS_OF_LIFE)
    return next((status is not None and status < 500 for status in statuses if status != 404), False)


def _failure(command: Sequence[str], what: str, log: IO[bytes]) -> ParityError:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
    lines = log.read().decode(errors="replace").strip().splitlines()[-LAST_LINES:]
    return ParityError(f'"{public_name(command[0])}" {what}: {foreign(" | ".join(lines))}'.removesuffix(": "))
