"""Run entries on this machine. Paths are relative to the working directory."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign
from parity_lib.report.folder import HTML_FILE, RENDERED, claim
from parity_lib.report.runner import run_notebook
from parity_lib.suite.index import report_page
from parity_lib.suite.inputs import find_inputs
from parity_lib.suite.outcome import Outcome
from parity_lib.suite.plan import Entry
from parity_lib.suite.programs import prepare, serving
from parity_lib.suite.stamp import clear_wreck, read_stamp, read_verdict, reasons_to_run, take_stamp


def run_here(entries: Sequence[Entry], out: Path, force: bool = False) -> Iterator[Outcome]:
    for entry in entries:
        if entry.resource:
            say(entry, f'running here; only a cluster looks for the resource "{entry.resource}"')
        yield run_entry(entry.model_copy(update={"resource": None}), out / entry.name, force)


def run_entry(entry: Entry, folder: Path, force: bool = False) -> Outcome:
    """Whatever goes wrong is this entry's outcome, and stops no other."""
    try:
        return _run(entry, folder, force)
    except Exception as error:
        return failed(entry, error)


def _run(entry: Entry, folder: Path, force: bool) -> Outcome:
    for command in entry.prepare:  # always: only the command knows what its product depends on
        prepare(command)
    make_way(folder)
    parameters, inputs = entry.resolved(), find_inputs(entry)
    stamp = take_stamp(entry, parameters, inputs)
    reasons = chain(
        (["--force was given"] if force else []), reasons_to_run(entry, parameters, stamp, folder), inputs.unknown
    )
    if reason := next(reasons, None):
        say(entry, f"running, since {reason}")
        with serving(entry.serve) as port:
            verdict, _ = run_notebook(entry.notebook, entry.parameters_at(port) | {"out": str(folder)})
    else:
        verdict = read_verdict(folder)
        stamp.resource = (read_stamp(folder) or stamp).resource
        (folder / HTML_FILE).write_text(report_page(folder), encoding="utf-8")  # git does not keep it current
    stamp.write(folder, verdict)
    return Outcome.of(entry.name, verdict, expect=entry.expect, skipped=reason is None)


def make_way(folder: Path) -> None:
    try:
        claim(folder, more=RENDERED)
    except ParityError:
        clear_wreck(folder)
        claim(folder, more=RENDERED)


def failed(entry: Entry, problem: str | Exception) -> Outcome:
    if not isinstance(problem, str | ParityError | OSError):
        traceback.print_exception(problem)
    if not isinstance(problem, str | ParityError):
        problem = f"{type(problem).__name__}: {foreign(problem)}"
    return Outcome(name=entry.name, expect=entry.expect, sentence=str(problem))


def say(entry: Entry, news: str) -> None:
    print(f"{entry.name}: {news}", file=sys.stderr, flush=True)
