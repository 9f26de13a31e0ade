"""SHA-256 fingerprints of arrays, files, values, code and the environment."""

import hashlib
import json
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from parity_lib.common.arrays import to_float32

PACKAGE = Path(__file__).parents[1]
LIBRARIES = (
    "parity",
    "numpy",
    "scipy",
    "torch",
    "transformers",
    "tokenizers",
    "mlx",
    "mlx-lm",
    "mtplx",
    "tilelang",
    "laya",
    "xgrammar",
    "onnxruntime",
)


class ArrayFingerprint(TypedDict):
    shape: list[int]
    sha256: str


def fingerprint_array(array: Any) -> ArrayFingerprint:
    """The shape, and the hash of the values as little-endian float32 in row-major order."""
    values = to_float32(array)
    data = np.ascontiguousarray(values, dtype="<f4").reshape(-1).data
    return {"shape": list(values.shape), "sha256": hashlib.sha256(data).hexdigest()}


def fingerprint_value(value: Any) -> str:
    """The hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_files(root: Path, paths: Iterable[Path]) -> str:
    """The hash of these files' contents and of their names under `root`. Dates and location play no part."""
    return fingerprint_value({path.relative_to(root).as_posix(): fingerprint_file(path) for path in paths})


def fingerprint_code(*parts: str) -> str:
    """The hash of parity's own source, or of the named subpackages."""
    folders = [PACKAGE / part for part in parts] or [PACKAGE]
    return fingerprint_files(PACKAGE, (path for folder in folders for path in folder.rglob("*.py")))


def environment() -> dict[str, str]:
    """The platform, and the versions of the libraries that decide results."""
    found = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    for library in LIBRARIES:
        for distribution in metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    return found
