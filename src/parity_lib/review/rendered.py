"""Are the notebook and the page that a reviewer reads those of this verdict?"""

import html
import re
from collections.abc import Mapping
from typing import Any

from parity_lib.core.evidence.storage import TIMINGS_FILE
from parity_lib.report.folder import NOTEBOOK_FILE, VERDICT_FILE
from parity_lib.report.seal import SEAL, fingerprint_page, seal

TAG = re.compile(r"<[^>]*>")


def has_banner(page: str, verdict: Mapping[str, Any]) -> bool:
    """Whether its text has the verdict's word, and then its sentence."""
    return f"{verdict['verdict']} {verdict['sentence']}" in html.unescape(TAG.sub("", page))


def shows_verdict(notebook: Any, verdict: Mapping[str, Any]) -> bool:
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    banners = [data for data in shown if data.get("text/plain") == f"{verdict['verdict']}: {verdict['sentence']}"]
    return bool(banners) and all(has_banner(data.get("text/html", ""), verdict) for data in banners)


def broken_seal(notebook: Any, verdict: Mapping[str, Any], timings: Mapping[str, Any]) -> list[str]:
    if SEAL not in notebook.metadata:
        return [f"{NOTEBOOK_FILE} has lost its seal"]
    problems = {
        "verdict": f"belongs to another run than {VERDICT_FILE}",
        "timings": f"belongs to another run than {TIMINGS_FILE}",
        "cells": "was edited, or run again, after the report was made",
    }
    expected, found = seal(notebook, verdict, timings), notebook.metadata[SEAL]
    return [f"{NOTEBOOK_FILE} {words}" for key, words in problems.items() if found.get(key) != expected[key]][:1]


def is_page_of(page: bytes, notebook: Any, verdict: Mapping[str, Any]) -> bool:
    """The one that the run wrote, or one that was built from the notebook here."""
    if (digest := fingerprint_page(page)) == notebook.metadata.get(SEAL, {}).get("page"):
        return has_banner(page.decode(), verdict)
    from parity_lib.report.render import to_html  # nbconvert takes a second to import

    return digest == fingerprint_page(to_html(notebook, verdict).encode())
