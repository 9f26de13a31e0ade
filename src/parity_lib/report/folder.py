"""Write a report or a recording into a folder: all of it or none, and over nothing but its predecessor."""

import hashlib
import json
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from parity_lib.common.documents import with_digest
from parity_lib.common.errors import ParityError
from parity_lib.common.folders import publishing_lock, staged
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import techniques
from parity_lib.core.evidence.storage import ARRAYS_FILE, EVIDENCE_FILE, TIMINGS_FILE, evidence_files
from parity_lib.engines.laya.json_export import laya_json
from parity_lib.report.code import code_sources

VERDICT_FILE = "verdict.json"
NOTEBOOK_FILE = "report.ipynb"
HTML_FILE = "report.html"
RENDERED = (NOTEBOOK_FILE, HTML_FILE)
ANSWERS_FILE = "evidence/answers.json"
LAYA_FILE = "evidence/laya.json"
TIMINGS = f"evidence/{TIMINGS_FILE}"
HANDOVER = "PARITY_HANDOVER"
"""Set by `parity run` to the folder where it expects the final record. It then publishes that with the notebook."""
STAGE, PREVIOUS = ".parity-new", ".parity-previous"
COMPLETE = "complete"
"""Written once all the previous files are set aside. It lists the new ones."""


def own_files(marker: str) -> list[str]:
    """The files of a report or of a recording, beside the one that vouches for them."""
    if marker != VERDICT_FILE:
        return [ARRAYS_FILE]
    evidence = [f"evidence/{name}" for name in (EVIDENCE_FILE, ARRAYS_FILE, TIMINGS_FILE)]
    return [*RENDERED, ANSWERS_FILE, LAYA_FILE, *evidence, *(name for each in techniques() for name in each.files)]


def result_files(result: Result, sources: Mapping[str, Any]) -> dict[str, bytes]:
    """`sources` is what `snapshot` found before the run."""
    files = {f"evidence/{name}": data for name, data in evidence_files(result.evidence).items()} | derived_files(result)
    timed = {TIMINGS, *(name for each in techniques() for name, has_timings in each.files.items() if has_timings)}
    digests = {name: None if name in timed else hashlib.sha256(data).hexdigest() for name, data in files.items()}
    verdict = result.to_dict() | {"sources": code_sources(result) | dict(sources)}
    return files | {VERDICT_FILE: verdict_file(verdict, digests)}


def derived_files(result: Result) -> dict[str, bytes]:
    """Parts of the evidence, in the layouts that other programs read."""
    answers = result.answers().filter(regex="^(precision|case|type|question|options|p_.*)$")
    files = {ANSWERS_FILE: answers.to_json(orient="records", double_precision=15).encode()}
    if result.evidence.inputs.task == "decision" and result.analyses:
        files[LAYA_FILE] = laya_json(result)
    return files | {name: data for each in techniques() for name, data in each.exports(result).items()}


def verdict_file(verdict: Mapping[str, Any], more_files: Mapping[str, str | None]) -> bytes:
    """It lists the files of its report, with the digest of each that a repeated run leaves the same."""
    document = with_digest({**verdict, "files": {**verdict.get("files", {}), **more_files}})
    return f"{json.dumps(document, indent=1, ensure_ascii=False)}\n".encode()


def claim(folder: Path, marker: str = VERDICT_FILE, more: Iterable[str] = ()) -> None:
    """Before the work starts: refuse a folder that the result could not go into, and mend what a killed run left."""
    if (folder / PREVIOUS).exists():
        with publishing_lock():
            _undo(folder, marker)
    _refuse_foreign(folder, marker, [marker, *(name for name in own_files(marker) if name not in RENDERED), *more])


def _refuse_foreign(folder: Path, marker: str, names: Iterable[str]) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ParityError(f'cannot write to "{folder}": "{existing}" is not a folder that may be written to')
    ours = _previous_files(folder, marker)
    for name in names:
        path = folder / name
        in_the_way = path.is_dir() or (path.parent.exists() and not path.parent.is_dir())
        if in_the_way or (os.path.lexists(path) and name not in ours):
            raise ParityError(f'"{path}" is in the way and parity did not write it; move it, or choose another folder')


def _previous_files(folder: Path, marker: str) -> list[str]:
    """The marker, and the files that it lists."""
    try:
        document = json.loads((folder / marker).read_bytes())
        if document["format"].startswith("parity-"):
            return [marker, *(name for name in own_files(marker) if name in document["files"])]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return []


def publish(folder: Path, files: Mapping[str, bytes], marker: str = VERDICT_FILE) -> None:
    """Write everything aside first. Then the old marker leaves first and the new one arrives last."""
    created = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with publishing_lock():
            _undo(folder, marker)
            _refuse_foreign(folder, marker, files)
            try:
                with staged(folder / STAGE, ((name, [data]) for name, data in files.items())), _signals_held():
                    _swap(folder, files, marker)
            finally:
                _undo(folder, marker)
    except OSError as error:
        raise ParityError(f'cannot write to "{folder}": {error.strerror}; what it held before is unchanged') from None
    finally:
        if created:
            with suppress(OSError):
                folder.rmdir()


def _swap(folder: Path, files: Mapping[str, bytes], marker: str) -> None:
    (folder / PREVIOUS).mkdir()
    for name in _previous_files(folder, marker):
        if os.path.lexists(folder / name):
            _move(folder / name, folder / PREVIOUS / name)
    (folder / PREVIOUS / COMPLETE).write_text("\n".join(files))
    for name in sorted(files, key=lambda name: name == marker):
        _move(folder / STAGE / name, folder / name)


def _undo(folder: Path, marker: str) -> None:
    """Put the previous files back if a swap stopped halfway, here or in a run that was killed; then tidy up."""
    if not (folder / marker).exists():
        if (folder / PREVIOUS / COMPLETE).exists():
            for name in set(own_files(marker)) & set((folder / PREVIOUS / COMPLETE).read_text().split()):
                (folder / name).unlink(missing_ok=True)
            (folder / PREVIOUS / COMPLETE).unlink()
        for name in (*own_files(marker), marker):
            if os.path.lexists(folder / PREVIOUS / name):
                _move(folder / PREVIOUS / name, folder / name)
    for leftover in (STAGE, PREVIOUS):
        shutil.rmtree(folder / leftover, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


@contextmanager
def _signals_held() -> Iterator[None]:
    """The swap takes a few renames. A Ctrl-C that falls among them comes too late, and the report is finished."""
    held = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in held}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
