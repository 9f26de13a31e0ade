"""What an entry's report was made from, kept beside it, and whether that still holds."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from parity_lib.common.documents import DIGEST, read_json, read_record
from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import environment, fingerprint_value
from parity_lib.common.folders import publishing_lock
from parity_lib.common.privacy import public_name
from parity_lib.core.checks.result import VERDICT_FORMAT
from parity_lib.core.settings import all_parameters
from parity_lib.core.verdicts import Verdict
from parity_lib.report.dependencies import Dependencies, fingerprint_path
from parity_lib.report.folder import VERDICT_FILE, own_files
from parity_lib.report.sources import CHECKPOINTS, Source
from parity_lib.review.verify import verify
from parity_lib.runtime.checkpoint import find_checkpoint
from parity_lib.suite.plan import Entry
from parity_lib.techniques.server.parameters import RUNTIMES
from parity_lib.techniques.speculative.parameters import DRAFTS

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


def take_stamp(entry: Entry, parameters: Mapping[str, Any], inputs: Dependencies) -> Stamp:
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
    if now.resource not in (None, then.resource):
        yield f'its report was not made on a worker with "{now.resource}"'
    yield from filter(None, (source.change for source in _sources(then, now)))
    _fetch_checkpoints(parameters)
    where = {name: value for name, value in parameters.items() if name in all_parameters() and value is not None}
    found = verify(folder, page=False, **where, notebook=entry.notebook)
    yield from (f"its report is damaged: {problem}" for problem in found.damaged)
    yield from found.overturned + found.stale + found.absent
    if not found.damaged and read_verdict(folder)[DIGEST] != then.verdict:
        yield "another run has replaced its report"


def _sources(then: Stamp, now: Stamp) -> Iterator[Source]:
    """What the entry adds to the sources of its report."""
    yield Source("the entry", then.entry, now.entry)
    for before, after in ((dict(then.inputs), dict(now.inputs)), (then.libraries, now.libraries)):
        for name in sorted(before | after):
            yield Source(f'"{name}"', before.get(name, "absent"), after.get(name, "absent"))


def _fetch_checkpoints(parameters: Mapping[str, Any]) -> None:
    """As a run would, since the hub may have newer weights than the disk. `verify` tells of any that are absent."""
    for role in CHECKPOINTS:
        if isinstance(name := parameters.get(role), str) and name not in DRAFTS:
            with suppress(ParityError):
                find_checkpoint(name, bool(parameters.get("trust_remote_code")), parameters.get("subfolder"))


def clear_wreck(folder: Path) -> None:
    """A verdict.json that is gone, or has a merge's conflict marks, no longer shows which files are parity's."""
    if stamp := read_stamp(folder):
        with publishing_lock():  # halfway through another run's publishing, it is gone too
            try:
                read_json(folder / VERDICT_FILE)
            except ParityError:
                for name in {VERDICT_FILE, *(name for name in stamp.files if name in own_files(VERDICT_FILE))}:
                    (folder / name).unlink(missing_ok=True)
