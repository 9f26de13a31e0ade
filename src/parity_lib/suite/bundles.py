"""What travels to a worker and back, since no disk is shared."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_code, fingerprint_files
from parity_lib.report.dependencies import MODULE, files_of, fingerprint_path
from parity_lib.report.folder import VERDICT_FILE, own_files, publish
from parity_lib.report.notebooks import shipped
from parity_lib.suite.inputs import find_inputs
from parity_lib.suite.plan import Entry
from parity_lib.suite.stamp import STAMP_FILE

MOST_BYTES = 256 * 2**20
BUILT = "build"
"""The folder for what `prepare` makes. A worker makes its own."""
REPORT_FILES = (*own_files(VERDICT_FILE), VERDICT_FILE)


@dataclass
class JobBundle:
    entry: Entry
    force: bool
    code: str
    files: dict[str, bytes]
    """By their paths from the folder of reports.yml."""
    executable: list[str]
    expected: dict[str, str]
    """The fingerprints of what cannot travel, and must be on the worker already."""
    previous: dict[str, bytes]
    """The last report. Only the worker can tell whether it is up to date there."""


def pack(entry: Entry, folder: Path, force: bool) -> JobBundle:
    ready = entry.model_copy(update={"needs": [need for need in entry.needs if not _is_built(entry, need)]})
    sent: list[Path] = []
    expected = {}
    for label, path in find_inputs(ready).paths.items():
        if Path(label).parts[:1] == ("..",):
            raise ParityError(
                f'"{label}" is outside the folder of the plan, so it cannot be sent; '
                "move it there, or give an absolute path that the worker has too"
            )
        if Path(label).is_absolute() or label.startswith(("~", MODULE)):
            expected[label] = fingerprint_path(path)
        elif not _is_built(entry, label):
            sent += files_of(Path(label))
            if sum(file.stat().st_size for file in set(sent)) > MOST_BYTES:
                raise ParityError(
                    f'with "{label}", its files are over the {MOST_BYTES >> 20} MiB that can be sent; give a hub name '
                    f'or an absolute path that the worker has, or make it under {BUILT}/ with "prepare"'
                )
    files = {file.as_posix(): file.read_bytes() for file in sent}
    executable = [name for name in files if os.access(name, os.X_OK)]
    return JobBundle(entry, force, fingerprint_parity(), files, executable, expected, report_files(folder))


def _is_built(entry: Entry, path: str) -> bool:
    return bool(entry.prepare) and Path(path).parts[:1] == (BUILT,)


def unpack(bundle: JobBundle, folder: Path) -> None:
    """On the worker: the inputs go into the working directory, and the last report into `folder`."""
    if bundle.code != fingerprint_parity():
        raise ParityError("the worker has another version of parity; install this one there")
    for root, files in ((Path(), bundle.files), (folder, bundle.previous)):
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
    for name in bundle.executable:
        Path(name).chmod(0o700)
    for label, digest in bundle.expected.items():
        path = _on_worker(bundle.entry, label)
        if path is None or fingerprint_path(path) != digest:
            what = f"the {label}" if label.startswith(MODULE) else f'"{label}"'
            raise ParityError(
                f"{what} is {'not' if path is None else 'another'} on the worker; "
                "only what has a relative path in the folder of the plan is sent"
            )


def _on_worker(entry: Entry, label: str) -> Path | None:
    if not label.startswith(MODULE):
        return path if (path := Path(label).expanduser()).exists() else None
    return find_inputs(entry.model_copy(update={"needs": []})).paths.get(label)


def fingerprint_parity() -> str:
    notebooks = list(shipped().values())
    return fingerprint_code() + fingerprint_files(notebooks[0].parent, notebooks)


def report_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in (*REPORT_FILES, STAMP_FILE) if (folder / name).is_file()}


def deliver(files: Mapping[str, bytes], folder: Path) -> None:
    """Only a report's own names are written, whatever came back."""
    publish(folder, {name: files[name] for name in REPORT_FILES if name in files})
    (folder / STAMP_FILE).write_bytes(files[STAMP_FILE])
