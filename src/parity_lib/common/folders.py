"""Putting files into a folder: all of them or none, and one run at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock


def publishing_lock() -> FileLock:
    """One for all of a user's folders, since a lock file inside one would be published with it."""
    return FileLock(Path(tempfile.gettempdir(), f"parity-{os.getuid()}.lock"))


@contextmanager
def staged(stage: Path, files: Iterable[tuple[str, Iterable[Any]]]) -> Iterator[Path]:
    """Write each file, from its pieces of bytes, into a folder that is removed with whatever is left in it."""
    try:
        for name, pieces in files:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            with (stage / name).open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def cache_folder() -> Path:
    return Path(os.environ.get("PARITY_CACHE") or platformdirs.user_cache_dir("parity")).expanduser().resolve()
