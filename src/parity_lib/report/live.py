"""A report while its notebook runs: the parameters, the verdict's place at the top, and the final record."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from IPython.display import display

from parity_lib.checks.result import Result
from parity_lib.digests import forget_digests
from parity_lib.errors import ParityError
from parity_lib.fingerprints import PACKAGE
from parity_lib.report.folder import HANDOVER, VERDICT_FILE, claim, publish, result_files
from parity_lib.report.pages import pending_html
from parity_lib.review.sources import snapshot
from parity_lib.settings import Settings, refuse_unknown

INJECTED = "# Parameters\n"


class NotPassedError(ParityError):
    """Raised by a notebook's last cell, so that plain papermill fails unless the verdict passes."""


class Report:
    """Make one in the cell after the parameters, as `Report(globals())`, and end the notebook with `finish`."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        _refuse_misspelt(namespace.get("In", []))
        forget_digests()
        # When the notebook is run again, a name such as `evidence` still holds what a later cell made.
        names = [name for name in Settings.model_fields if name in namespace]
        self.settings = Settings(**{name: namespace[name] for name in names if not _is_ours(namespace[name])})
        if self.settings.out_folder and HANDOVER not in os.environ:
            claim(self.settings.out_folder)
        self._sources = snapshot(dict(self.settings))
        self._verdict = display(
            {"text/html": pending_html(), "text/plain": "no verdict yet"}, raw=True, display_id=True
        )

    def finish(self, result: Result) -> None:
        """Save the verdict and its evidence, and show the verdict at the top."""
        handover = os.environ.get(HANDOVER)
        if handover and Path(handover, VERDICT_FILE).exists():
            raise ParityError("report.finish ran twice, and a report has one verdict; run the notebook once for each")
        if folder := Path(handover) if handover else self.settings.out_folder:
            publish(folder, result_files(result, self._sources))
        if self._verdict is not None:
            self._verdict.update(result)
        if handover:
            return
        # JupyterLab's "Run All Cells" leaves its user at the end of the notebook.
        if not result.passed:
            raise NotPassedError(repr(result))
        print(f"{result!r}\nThe checks and notes are at the top.")


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith(f"{PACKAGE.name}.")


def _refuse_misspelt(cells: list[str]) -> None:
    """papermill only warns of a parameter that the notebook lacks. Its cell follows the one that declares them."""
    for declared, injected in pairwise(cells):
        if injected.startswith(INJECTED) and _assigned(declared).keys() & Settings.model_fields.keys():
            refuse_unknown(_assigned(injected), _assigned(declared))


def _assigned(source: str) -> dict[str, None]:
    return dict.fromkeys(re.findall(r"^(\w+)\s*(?::[^=\n]+)?=", source, re.MULTILINE))
