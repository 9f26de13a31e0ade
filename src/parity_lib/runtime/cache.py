"""Scores on disk: a scratch folder for one run, and a cache of the built-in reference's across runs."""

import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from parity_lib.common import janitor
from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_file
from parity_lib.common.folders import cache_folder
from parity_lib.common.precision import Precision
from parity_lib.runtime.runner import Weights

DEFAULT_GIGABYTES = "8"
SHARE_FOR_LOGITS = 1 / 32
"""Logits that would take more of the cache are kept as hidden states, from which they take a while to make."""
GRACE_SECONDS = 60
LOCK_FILE = ".lock"


def cache_cap() -> float:
    """In bytes."""
    value = os.environ.get("PARITY_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(value) * 1e9
    except ValueError:
        raise ParityError(f'PARITY_CACHE_GB is "{value}"; give a number of gigabytes') from None


class Scratch:
    """A folder that lives as long as this object. It lies beside the cache, so that files pass between them by link."""

    def __init__(self, needs: float = 0) -> None:
        parent = _private(cache_folder() / "scratch")
        _sweep(parent)
        if needs > (free := shutil.disk_usage(parent).free):
            raise ParityError(
                f"this run needs {needs / 1e9:.1f} GB of disk for logits and weights, and {free / 1e9:.1f} GB "
                "is free; lower limit, or point PARITY_CACHE at a larger disk"
            )
        self.path = Path(tempfile.mkdtemp(dir=parent))
        janitor.watch(self.path)
        (lock := FileLock(self.path / LOCK_FILE, thread_local=False)).acquire()
        self.remove = weakref.finalize(self, _remove, self.path, lock)


def _private(folder: Path) -> Path:
    """Logits reveal the text that they came from."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    janitor.release(folder)
    lock.release()


def _sweep(parent: Path) -> None:
    """Remove what a crash of the machine left behind. A living run holds the lock on its folder."""
    for folder in parent.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime < GRACE_SECONDS:
                continue
            with FileLock(folder / LOCK_FILE, blocking=False):  # its Timeout is an OSError
                shutil.rmtree(folder)


def _places(name: str) -> tuple[Path, Path]:
    """Of a cached file, and of the SHA-256 that it had when it was written."""
    return cache_folder() / "scores" / name, cache_folder() / "digests" / name


def fetch(path: Path) -> bool:
    """Link the cached file of this name to `path`. The link keeps it, even if another run trims the cache."""
    cached, digest = _places(path.name)
    with suppress(OSError):
        os.link(cached, path)
        if digest.is_file() and digest.read_bytes() == fingerprint_file(path).encode():
            os.utime(cached)
            return True
        cached.unlink()
    path.unlink(missing_ok=True)
    return False


def keep(path: Path) -> None:
    """Add a finished file to the cache. Where that fails, the next run computes it again."""
    cached, digest = _places(path.name)
    with suppress(OSError):
        os.link(path, _private(cached.parent) / path.name)
        (_private(digest.parent) / path.name).write_text(fingerprint_file(path))


def trim() -> None:
    """Drop the files that were used longest ago, down to the cap."""
    files = []
    for path in (cache_folder() / "scores").glob("*"):
        with suppress(OSError):
            files.append((path.stat().st_mtime, path.stat().st_size, path))
    room = cache_cap()
    for _, size, path in sorted(files, reverse=True):
        room -= size
        for place in _places(path.name) if room < 0 else ():
            place.unlink(missing_ok=True)


@dataclass
class ScratchFiles:
    """What only a fresh recording has: its whole logits and its weights, by the dtype that was asked for."""

    scratch: Scratch
    weights: dict[Precision, Weights] = field(default_factory=dict)

    def folder(self, asked: Precision) -> Path:
        return self.scratch.path / asked
