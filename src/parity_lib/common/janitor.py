"""Processes and scratch folders end with the run that made them, even if that is killed.

A killed process cleans up nothing. So a second, small one runs this file, and cleans up once the first is gone.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import psutil

FAMILY = "PARITY_FAMILY"
"""Every descendant of a worker inherits this variable, also one that leaves the worker's process group."""


def new_family() -> dict[str, str]:
    """What to add to the environment of a process, so that `end_family` finds all that it starts."""
    return {FAMILY: uuid.uuid4().hex}


def end_family(group: int, family: str) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(FAMILY) == family:
                process.kill()


def watch(thing: Path | tuple[int, str]) -> None:
    """Have a folder removed, or a family ended, if this process ends before it calls `release`."""
    _tell(True, thing)


def release(thing: Path | tuple[int, str]) -> None:
    _tell(False, thing)


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="parity-", dir=parent) as name:
        watch(folder := Path(name))
        try:
            yield folder
        finally:
            release(folder)


def _tell(wanted: bool, thing: Path | tuple[int, str]) -> None:
    with suppress(BrokenPipeError):
        _janitor(os.getpid())[1].write(f"{json.dumps([wanted, thing], default=str)}\n".encode())


@cache
def _janitor(owner: int) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, str(owner)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdin is not None
    return process, process.stdin


def _messages(owner: int) -> Iterator[bytes]:
    """Until the owner is gone. A process that it forked may hold the pipe open for longer."""
    with open(0, "rb", buffering=0) as pipe:
        while True:
            if select.select([pipe], [], [], 1)[0]:
                if not (line := pipe.readline()):
                    return
                yield line
            elif os.getppid() != owner:
                return


def _main(owner: int) -> None:
    left: list[str | list[int | str]] = []
    for wanted, thing in map(json.loads, _messages(owner)):
        left = [each for each in left if each != thing] + ([thing] if wanted else [])
    for group, family in (thing for thing in left if isinstance(thing, list)):
        end_family(int(group), str(family))
    for folder in (thing for thing in left if isinstance(thing, str)):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
