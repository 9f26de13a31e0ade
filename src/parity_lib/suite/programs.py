"""The programs that an entry runs around its notebook: those that prepare its files, and its server."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import public_name
from parity_lib.common.processes import LOOPBACK, claim_port, complaint, running, started, status_of

PORT = "{port}"
SIGNS_OF_LIFE = ("/health", "/v1/models")
SECONDS_TO_START = 900


def prepare(command: Sequence[str]) -> None:
    _announce(command)
    with TemporaryFile() as log, running(command, stdout=log, stderr=log) as process:
        if process.wait():
            raise ParityError(f'"{public_name(command[0])}" exited with status {process.returncode}: {complaint(log)}')


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int | None]:
    """Start the server on a free port, and give the port once it answers."""
    if not command:
        yield None
        return
    port = claim_port()
    command = [word.replace(PORT, str(port)) for word in command]
    _announce(command)
    with started(f'"{public_name(command[0])}"', command, lambda: _answers(port), SECONDS_TO_START):
        yield port


def _announce(command: Sequence[str]) -> None:
    """Without its arguments: a CI log is often public, and they may hold a key."""
    print(f"starting {public_name(command[0])}", file=sys.stderr, flush=True)


def _answers(port: int) -> bool:
    """A server that is still loading says 503; one that wants a key is ready."""
    statuses = (status_of(f"http://{LOOPBACK}:{port}{path}") for path in SIGNS_OF_LIFE)
    return next((status is not None and status < 500 for status in statuses if status != 404), False)
