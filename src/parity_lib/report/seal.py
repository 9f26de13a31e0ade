"""What ties an executed notebook to its verdict and to the notebook that it was run from."""

import hashlib
from collections.abc import Mapping
from typing import Any

from parity_lib.common.documents import DIGEST
from parity_lib.common.fingerprints import fingerprint_value

SEAL = "parity"
"""The key in the notebook's metadata."""


def fingerprint_source(notebook: Any) -> str:
    return fingerprint_value([(cell.cell_type, cell.source) for cell in notebook.cells])


def fingerprint_page(page: bytes) -> str:
    return hashlib.sha256(page.replace(b"\r\n", b"\n")).hexdigest()


def seal(notebook: Any, verdict: Mapping[str, Any], timings: Mapping[str, Any]) -> dict[str, Any]:
    """The notebook vouches for the verdict and not the other way round, since its figures of latency change.

    What JupyterLab adds when it saves a notebook that was only read plays no part.
    """
    shown = [
        [output.get("data") or output.get("text") for output in cell.get("outputs", [])] for cell in notebook.cells
    ]
    cells = fingerprint_value([fingerprint_source(notebook), shown])
    return {"verdict": verdict[DIGEST], "timings": timings[DIGEST], "cells": cells}
