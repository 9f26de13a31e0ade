"""What an entry's report was made from, kept beside it, and whether that still holds."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from parity_lib.checks.result import VERDICT_FORMAT
from parity_lib.checks.verdicts import Verdict
from parity_lib.documents import DIGEST, read_json, read_record
from parity_lib.engines.checkpoint import find_checkpoint
from parity_lib.engines.spec import RUNTIMES
from parity_lib.errors import ParityError
from parity_lib.fingerprints import environment, fingerprint_value
from parity_lib.privacy import public_name
from parity_lib.report.folder import OWN_FILES, VERDICT_FILE, locked
from parity_lib.review.sources import CHECKPOINTS
from parity_lib.review.verify import verify
from parity_lib.settings import DRAFTS, Settings
from parity_lib.suite.inputs import Inputs, fingerprint_path
from parity_lib.suite.plan import Entry

STAMP_FILE = "parity-entry.json"
ADDRESS = re.compile(r"https?://", re.IGNORECASE)


class Stamp(BaseModel):
    """It covers what a report does not record: the entry, and files and libraries that parity itself never opened."""

    format: Literal["parity-entry/1"] = "parity-entry/1"
    expect: Verdict
    entry: str
    resource: str | None = None
    """That of the worker which made the report."""
    inputs: list[tuple[str, str]]
    libraries: dict[str, str]
    verdict: str = ""
    """The digest of the verdict.json that all this is about."""
    files: list[str] = []

    def write(self, folder: Path, verdict: Mapping[str, Any]) -> None:
        stamp = self.model_copy(update={"verdict": verdict[DIGEST], "files": sorted(verdict["files"])})
        (folder / STAMP_FILE).write_text(f"{stamp.model_dump_json(indent=1)}\n", encoding="utf-8")


def take_stamp(entry: Entry, parameters: Mapping[str, Any], inputs: Inputs) -> Stamp:
    """Taken before the run, so that an edit during it shows next time."""
    typed = json.dumps(parameters, default=repr)
    return Stamp(
        expect=entry.expect,
        entry=fingerprint_value([entry.notebook, typed, entry.prepare, entry.serve]),
        resource=entry.resource,
        inputs=sorted((public_name(label), fingerprint_path(path)) for label, path in inputs.paths.items()),
        libraries=dict(sorted((inputs.libraries | environment()).items())),
    )


def read_stamp(folder: Path) -> Stamp | None:
    try:
        return Stamp.model_validate(read_json(folder / STAMP_FILE))
    except (ParityError, ValidationError):
        return None


def read_verdict(folder: Path) -> dict[str, Any]:
    return read_record(folder / VERDICT_FILE, VERDICT_FORMAT)


def reasons_to_run(entry: Entry, parameters: Mapping[str, Any], now: Stamp, folder: Path) -> Iterator[str]:
    """The cheapest first. Whatever cannot be shown to be unchanged is a reason."""
    if not (folder / VERDICT_FILE).is_file():
        yield "it has no report yet"
        return
    if any(isinstance(value, str) and (value in RUNTIMES or ADDRESS.search(value)) for value in parameters.values()):
        yield "a live server can change at any time"
    if (then := read_stamp(folder)) is None:
        yield f"its report has no readable {STAMP_FILE}"
        return
    if then.entry != now.entry:
        yield "its parameters have changed"
    if now.resource not in (None, then.resource):
        yield f'its report was not made on a worker with "{now.resource}"'
    for name, _ in sorted(set(then.inputs) ^ set(now.inputs)):
        yield f'"{name}" has changed'
    for name in sorted(then.libraries | now.libraries):
        if (was := then.libraries.get(name, "absent")) != (version := now.libraries.get(name, "absent")):
            yield f"{name} was {was} and is {version}"
    _fetch_checkpoints(parameters)
    where = {name: value for name, value in parameters.items() if name in Settings.model_fields and value is not None}
    found = verify(folder, page=False, **where, notebook=entry.notebook)
    yield from (f"its report is damaged: {problem}" for problem in found.damaged)
    yield from found.overturned + found.stale + found.unchecked
    if not found.damaged and read_verdict(folder)[DIGEST] != then.verdict:
        yield "another run has replaced its report"


def _fetch_checkpoints(parameters: Mapping[str, Any]) -> None:
    """As a run would, since the hub may have newer weights than the disk. `verify` tells of any that are absent."""
    for role in CHECKPOINTS:
        if isinstance(name := parameters.get(role), str) and name not in DRAFTS:
            with suppress(ParityError):
                find_checkpoint(name, bool(parameters.get("trust_remote_code")), parameters.get("subfolder"))


def clear_wreck(folder: Path) -> None:
    """A verdict.json that is gone, or has a merge's conflict marks, no longer shows which files are parity's."""
    if stamp := read_stamp(folder):
        with locked(folder):  # halfway through another run's publishing, it is gone too
            try:
                read_json(folder / VERDICT_FILE)
            except ParityError:
                for name in {VERDICT_FILE, *(name for name in stamp.files if name in OWN_FILES[VERDICT_FILE])}:
                    (folder / name).unlink(missing_ok=True)
