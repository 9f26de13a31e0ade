"""The SHA-256 of a checkpoint's files, each of which is read once in a run."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from parity_lib.common.fingerprints import fingerprint_file

READERS = 4
FINE_TICK, COARSE_TICK = 20_000_000, 2_000_000_000
"""In nanoseconds: how long a file system may give two writes the same date."""


class Stamp(NamedTuple):
    """What any write to a file changes. `touch` can set the first date back, and not the second."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


_known: dict[Stamp, str] = {}


def stamp(path: Path) -> Stamp:
    found = path.stat()
    return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def forget_digests() -> None:
    """Call it as a run starts: a date vouches for contents only within one."""
    _known.clear()


def digest_files(root: Path, paths: Iterable[Path]) -> dict[str, str]:
    """By name under `root`."""
    paths = sorted(paths)
    pool = ThreadPoolExecutor(min(READERS, os.cpu_count() or 1))
    try:
        found = pool.map(_digest, paths)
        return {path.relative_to(root).as_posix(): digest for path, digest in zip(paths, found, strict=True)}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _digest(path: Path) -> str:
    now, before = time.time_ns(), stamp(path)
    if (digest := _known.get(before)) is None:
        digest = fingerprint_file(path)
        settled = now - before.changed > (FINE_TICK if before.changed % 10**7 else COARSE_TICK)
        if settled and stamp(path) == before:
            _known[before] = digest
    return digest
