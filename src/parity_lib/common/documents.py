"""JSON files that others may have damaged: reading one within limits, and the digest that shows it is as written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_value

MOST_BYTES = 256 * 2**20
DIGEST = "digest"


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ParityError(f"{path} is not a file")
        if path.stat().st_size > most:
            raise ParityError(f"{path} is over the limit of {most >> 20:,} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ParityError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, most: int = MOST_BYTES) -> Any:
    return parse_json(read_bytes(path, most), path)


def parse_json(data: bytes, path: Path) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise ParityError(f"{path} is damaged: its values are nested too deeply") from None
    except ValueError as error:
        raise ParityError(f"{path} is damaged: it is cut short, or is not JSON ({error})") from None


def read_record(path: Path, expected: str) -> dict[str, Any]:
    """A document of parity's own, in this format."""
    document = read_json(path)
    if not isinstance(document, dict) or "format" not in document:
        raise ParityError(f"{path} is damaged: it states no format")
    if document["format"] != expected:
        raise ParityError(f'{path} has the format "{document["format"]}"; this version of parity reads "{expected}"')
    if DIGEST not in document:
        raise ParityError(f"{path} is damaged: it has no digest; make it again")
    if document != with_digest(document):
        raise ParityError(f"{path} is damaged: it has changed since it was written")
    return document


def with_digest(document: Mapping[str, Any]) -> dict[str, Any]:
    """The digest is of the values as they read back, so indentation and line endings play no part."""
    rest = {key: value for key, value in document.items() if key != DIGEST}
    return rest | {DIGEST: fingerprint_value(json.loads(json.dumps(rest)))}
