"""Read reports.yml into its entries, one for each report, and refuse a bad file before anything runs."""

import contextlib
import fnmatch
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel

from parity_lib.checks.verdicts import SEVERITY, Verdict
from parity_lib.errors import ParityError, suggest
from parity_lib.privacy import foreign
from parity_lib.report.notebooks import declared_parameters, find_notebook, read_notebook, resolve
from parity_lib.settings import refuse_unknown
from parity_lib.strict_yaml import as_parameter, parse
from parity_lib.suite.programs import PORT
from parity_lib.workloads.files import read_text

FORMAT = "parity-reports/1"
MOST_BYTES = 128 * 2**10
MOST_ENTRIES = 500
KEYS = ("notebook", "name", "parameters", "matrix", "expect", "resource", "prepare", "serve", "needs")
NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,119}", re.ASCII)
INDEX_FILE = "README.md"
FILE_PARAMETERS = ("candidate", "reference", "workload")
"""Those that are refused if their file is missing."""


class Entry(BaseModel, frozen=True):
    name: str
    """The name of its report's folder."""
    notebook: str
    parameters: dict[str, Any] = {}
    expect: Verdict = "equivalent"
    resource: str | None = None
    prepare: list[list[str]] = []
    serve: list[str] = []
    needs: list[str] = []

    def __str__(self) -> str:
        given = [part for name, value in self.parameters.items() for part in ("-p", name, str(value))]
        return f"{self.name}: {shlex.join([self.notebook, *given])}"

    def reads(self, folder: Path) -> bool:
        """Whether it names this folder, which is absolute, or something in it."""
        texts = [value for value in (*self.parameters.values(), *self.needs) if isinstance(value, str)]
        return any(Path(text).absolute().is_relative_to(folder) for text in texts)

    def parameters_at(self, port: int | None) -> dict[str, Any]:
        return {
            name: value.replace(PORT, str(port)) if port and isinstance(value, str) else value
            for name, value in self.parameters.items()
        }

    def resolved(self, leave_out: Sequence[str] = ()) -> dict[str, Any]:
        """Every parameter of the notebook, with its type. Paths are relative to the working directory."""
        declared = declared_parameters(read_notebook(find_notebook(self.notebook)))
        given = self.parameters_at(1 if self.serve else None)
        refuse_unknown(given, declared)
        declared = {name: value for name, value in declared.items() if name not in (*leave_out, "out")}
        return declared | resolve(declared, {name: given[name] for name in given if name in declared})[1]


def load_plan(path: Path) -> list[Entry]:
    if not path.is_file():
        raise ParityError(f'"{path}" does not exist')
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ParityError(f"the file is over the limit of {MOST_BYTES >> 10} KiB; split it")
        with contextlib.chdir(path.parent):
            return _entries(parse(read_text(Path(path.name))))
    except ParityError as error:
        raise ParityError(f"{path.name}{' ' if re.match(r'(line|run) [0-9]', str(error)) else ': '}{error}") from None


def choose(entries: list[Entry], only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Entry]:
    """A pattern that matches nothing is refused: a gate that runs nothing would pass."""
    names = [entry.name for entry in entries]
    matches = {pattern: fnmatch.filter(names, pattern) for pattern in (*only, *skip)}
    for pattern, found in matches.items():
        if not found:
            raise ParityError(f'no entry is called "{pattern}"; {suggest(pattern, names)}')
    wanted = {name for pattern in only for name in matches[pattern]} if only else set(names)
    wanted -= {name for pattern in skip for name in matches[pattern]}
    if not wanted:
        raise ParityError("--skip leaves no entry to run")
    return [entry for entry in entries if entry.name in wanted]


def _entries(document: Any) -> list[Entry]:
    if isinstance(document, dict):
        _refuse_keys(document, ("format", "runs"))
        if document.get("format", FORMAT) != FORMAT:
            raise ParityError(f'its format is "{document["format"]}"; this version of parity reads "{FORMAT}"')
        document = document.get("runs")
    if not isinstance(document, list) or not document:
        raise ParityError('expected a list of runs under "runs", each with a "notebook"')
    found: dict[str, tuple[str, Entry]] = {}
    for number, run in enumerate(document, 1):
        where = f"line {run.line}" if hasattr(run, "line") else f"run {number}"
        with _at(where):
            for entry in _expand(run, room=MOST_ENTRIES - len(found)):
                if (folder := entry.name.lower()) in found:  # on macOS, names that differ in case are one folder
                    hint = "label the values of the matrix" if found[folder][0] == where else 'give one a "name"'
                    raise ParityError(f'the folder "{entry.name}" is taken by the run at {found[folder][0]}; {hint}')
                found[folder] = where, entry
    for where, entry in found.values():
        with _at(f"{where} ({entry.name})"):
            _check_parameters(entry)
    return [entry for _, entry in found.values()]


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except ParityError as error:
        raise ParityError(f"{where}: {error}") from None


def _refuse_keys(fields: dict[str, Any], known: Sequence[str]) -> None:
    for key in fields:
        if key not in known:
            raise ParityError(f'unknown key "{key}"; {suggest(key, known)}')


def _expand(run: Any, room: int) -> Iterator[Entry]:
    if not isinstance(run, dict) or not run:
        raise ParityError('a run is a mapping, such as "notebook: torch"')
    parameters, matrix = _mapping(run, "parameters"), _mapping(run, "matrix")
    if "out" in run.keys() | parameters.keys() | matrix.keys():
        raise ParityError('a run takes no "out": its folder is its "name", under outputs/ or under --out')
    _refuse_keys(run, KEYS)
    if (notebook := _text(run, "notebook")) is None:
        raise ParityError('"notebook" is missing')
    if both := parameters.keys() & matrix.keys():
        raise ParityError(f'"{min(both)}" is under both "parameters" and "matrix"')
    axes = [_axis(name, values) for name, values in matrix.items()]
    if math.prod(map(len, axes)) > room:
        raise ParityError(f"with its matrices written out, the file is over the limit of {MOST_ENTRIES} entries")
    stem, common = _text(run, "name") or _label(notebook.removesuffix(".ipynb")), _common(run)
    for cell in itertools.product(*axes):
        name = "-".join([stem, *(label for label, _ in cell)])
        if not NAME.fullmatch(name) or name.lower() == INDEX_FILE.lower():
            raise ParityError(
                f'"{name[:200]}" cannot name a folder; use up to 120 letters, digits and ._+-, and no sign first'
            )
        values = parameters | {key: value for key, (_, value) in zip(matrix, cell, strict=True)}
        if bool(common["serve"]) != any(isinstance(value, str) and _is_served(value) for value in values.values()):
            raise ParityError(f'"serve" and a parameter such as candidate: "http://127.0.0.1:{PORT}" need each other')
        typed = {key: as_parameter(value) for key, value in values.items()}
        yield Entry(name=name, notebook=notebook, parameters=typed, **common)


def _is_served(value: str) -> bool:
    return f":{PORT}" in value


def _common(run: dict[str, Any]) -> dict[str, Any]:
    """What all the entries of a matrix share."""
    expect = _text(run, "expect") or "equivalent"
    if expect not in SEVERITY:
        raise ParityError(f'"expect": "{expect}" is not a verdict; {suggest(expect, SEVERITY)}')
    serve = _words(command) if (command := _text(run, "serve")) else []
    if serve and not any(PORT in word for word in serve):
        raise ParityError(f'"serve" must take its port as {PORT}, so that no other server is checked in its place')
    return {
        "expect": expect,
        "resource": _text(run, "resource"),
        "prepare": [_words(command) for command in _texts(run, "prepare")],
        "serve": serve,
        "needs": _texts(run, "needs"),
    }


def _axis(name: str, values: Any) -> list[tuple[str, Any]]:
    """Each value of one parameter, after its part of the folder's name."""
    if not isinstance(values, list | dict) or not values:
        raise ParityError(f'"matrix": "{name}" takes a list of values, or a mapping from labels to values')
    if isinstance(values, dict):
        return list(values.items())
    return [(_label("_".join(map(str, value)) if isinstance(value, list) else str(value)), value) for value in values]


def _label(text: str) -> str:
    """Of a path or a hub name, the last part."""
    return re.sub(r"[^\w.+-]+", "_", PurePosixPath(text).name, flags=re.ASCII).strip("_")


def _mapping(run: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(run.get(key), dict | None):
        raise ParityError(f'"{key}" takes a mapping from the names of parameters')
    return run.get(key) or {}


def _text(run: dict[str, Any], key: str) -> str | None:
    if key in run and not (isinstance(run[key], str) and run[key].strip()):
        raise ParityError(f'"{key}" takes one text')
    return str(run[key]) if key in run else None


def _texts(run: dict[str, Any], key: str) -> list[str]:
    values = run.get(key, [])
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(value, str) and value.strip() for value in values):
        raise ParityError(f'"{key}" takes a text, or a list of texts')
    return [str(value) for value in values]


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ParityError(f"cannot read the command {foreign(command)}: {str(error).lower()}") from None
    if operators := {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}.intersection(words):
        raise ParityError(f'a command runs without a shell, so "{min(operators)}" means nothing; use a script')
    if not words or not words[0]:
        raise ParityError(f'the command "{command}" names no program')
    return words


def _check_parameters(entry: Entry) -> None:
    """A file that is missing is no fault of the plan: it may yet be built, or be on another machine."""
    if entry.notebook.endswith(".ipynb") and not Path(entry.notebook).exists():
        return
    if problem := _problem(entry):
        paths = [
            name for name in FILE_PARAMETERS if entry.prepare or re.search(r"[./]", str(entry.parameters.get(name)))
        ]
        if problem == _problem(entry, leave_out=paths):
            raise ParityError(problem)


def _problem(entry: Entry, leave_out: Sequence[str] = ()) -> str | None:
    try:
        entry.resolved(leave_out)
    except (ParityError, OSError) as error:
        return str(error)
    return None


def missing_file(entry: Entry) -> str | None:
    """Why an entry could not run as things stand, unless its own preparation may mend that."""
    return None if entry.prepare else _problem(entry)
