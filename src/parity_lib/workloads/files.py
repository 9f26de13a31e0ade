"""Read cases from the user's JSONL, JSON, YAML, CSV or text file."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from parity_lib.errors import ParityError, explain, suggest
from parity_lib.workloads.bounds import TOO_DEEP, load_yaml, require_shallow
from parity_lib.workloads.cases import Case
from parity_lib.workloads.laya_format import laya_fields

MOST_BYTES = 64 * 2**20
MOST_YAML_BYTES = 4 * 2**20
"""YAML is read about a hundred times more slowly than JSON."""
MOST_CASES = 100_000
TOO_LONG = "it holds a number of thousands of digits"
INPUTS = ("prompt", "messages", "ids", "question")
ALIASES = {"text": "prompt", "token_ids": "ids", "input_ids": "ids", "context": "state", "choices": "options"}
ALIASES |= {"schema": "grammar", "json_schema": "grammar"}

Rows = Iterator[tuple[str, Any]]
"""Each entry of a file, after the words that say where it is."""


def read_cases(path: Path) -> list[Case]:
    try:
        cases = _collect(_one_question_each(_bounded(_reader(path)(read_text(path)))))
    except RecursionError:
        raise ParityError(f"{path.name}: {TOO_DEEP}") from None
    except ParityError as error:
        separator = " " if re.match(r"(line|row|case) \d", str(error)) else ": "
        raise ParityError(f"{path.name}{separator}{error}") from None
    return cases


def _reader(path: Path) -> Callable[[str], Rows]:
    if path.suffix.lower() not in READERS:
        raise ParityError(f"the name of a workload ends in one of {', '.join(READERS)}")
    return READERS[path.suffix.lower()]


def read_text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise ParityError(f"the file is over the limit of {MOST_BYTES >> 20} MiB; split it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ParityError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ParityError("the file holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def _bounded(rows: Rows) -> Rows:
    for where, row in rows:
        try:
            require_shallow(row)
        except ValueError as error:
            raise ParityError(f"{where}: {error}") from None
        yield where, row


def _one_question_each(rows: Rows) -> Rows:
    """An entry may be a request to laya: a `state`, and its `questions` by name."""
    for number, (where, row) in enumerate(rows, 1):
        if not isinstance(row, dict) or not isinstance(row.get("questions"), dict) or row.keys() & INPUTS:
            yield where, row
            continue
        if row.get("state") is None or not row["questions"]:
            raise ParityError(f'{where}: a request needs a "state", and at least one entry under "questions"')
        for name, definition in row["questions"].items():
            place = f'{where}, question "{name}"'
            try:
                fields = laya_fields(definition)
            except ValueError as error:
                raise ParityError(f"{place}: {error}") from None
            yield place, {"id": f"{row.get('id', f'state {number}')}/{name}", "state": row["state"], **fields}


def _collect(rows: Rows) -> list[Case]:
    cases: dict[str, Case] = {}
    for where, row in rows:
        if len(cases) == MOST_CASES:
            raise ParityError(f"the file is over the limit of {MOST_CASES:,} cases; split it")
        try:
            case = Case.model_validate({"id": f"case {len(cases) + 1}"} | _fields(row))
        except ValidationError as error:
            raise ParityError(f"{where}: {explain(error)}") from None
        except ValueError as error:
            raise ParityError(f"{where}: {error}") from None
        if case.id in cases:
            raise ParityError(f'{where}: the id "{case.id}" is taken by an earlier case')
        cases[case.id] = case
    if not cases:
        raise ParityError("the file holds no cases")
    return list(cases.values())


def _field_name(key: Any) -> str:
    name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return ALIASES.get(name, name)


def _fields(row: Any) -> dict[str, Any]:
    """The fields of a case. Keys of the user's own, such as a category or an expected answer, are left aside."""
    if isinstance(row, str):
        row = {"prompt": row}
    elif isinstance(row, list):
        row = {"messages" if row and isinstance(row[0], dict) else "ids": row}
    elif not isinstance(row, dict):
        raise ValueError(f"a case is a text, a list or an object, and this is {json.dumps(row)}")
    row = _first_turn(row)
    fields: dict[str, Any] = {}
    for key, value in row.items():
        name = _field_name(key)
        if name in Case.model_fields and value is not None and not (isinstance(value, str) and not value.strip()):
            if name in fields:
                raise ValueError(f'"{name}" is given twice, the second time as "{key}"')
            fields[name] = value
    if not fields.keys() & INPUTS:
        _name_the_typo(row)
    if "question" not in fields:
        fields.pop("type", None)
    elif isinstance(fields.get("state"), dict | list):
        fields["state"] = json.dumps(fields["state"], ensure_ascii=False)
    return fields | {name: _listed(name, fields[name]) for name in fields.keys() & {"options", "ids", "messages"}}


def _first_turn(row: dict[Any, Any]) -> dict[Any, Any]:
    """A Spec-Bench question as a chat. Its later turns follow an answer that the file does not hold."""
    given = {_field_name(key): value for key, value in row.items()}
    if "turns" not in given or given.keys() & INPUTS:
        return row
    turns = given["turns"]
    if not isinstance(turns, list) or not turns or not isinstance(turns[0], str) or not turns[0].strip():
        raise ValueError('"turns" is a list of what the user says, and must begin with a text')
    name = "/".join(str(given[key]) for key in ("category", "question_id") if given.get(key) is not None)
    named = {"id": name} if "question_id" in given else {}
    return named | given | {"messages": [{"role": "user", "content": turns[0]}]}


def _name_the_typo(row: dict[Any, Any]) -> None:
    for key in row:
        hint = suggest(_field_name(key), INPUTS)
        if _field_name(key) not in Case.model_fields and hint.endswith("?"):
            raise ValueError(f'"{key}" is not a field of a case; {hint}')


def _listed(name: str, value: Any) -> Any:
    """A list that was written in one cell: as JSON, as `a | b` for options, or as `1 2 3` for ids."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("[") or name == "messages":
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f'"{name}" is not a JSON list: {error.msg}') from None
    return [part.strip() for part in value.split("|")] if name == "options" else value.replace(",", " ").split()


def _lines(text: str) -> Rows:
    # Not splitlines(), which also breaks at characters that a prompt may hold, such as U+2028.
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _jsonl(text: str) -> Rows:
    for where, line in _lines(text):
        try:
            yield where, json.loads(line)
        except json.JSONDecodeError as error:
            raise ParityError(f"{where}: not JSON ({error.msg}, column {error.colno}); write one case a line") from None
        except ValueError:
            raise ParityError(f"{where}: {TOO_LONG}") from None


def _json(text: str) -> Rows:
    try:
        return _entries(json.loads(text) if text.strip() else [])
    except json.JSONDecodeError as error:
        hint = "; for one case a line, name the file .jsonl" if error.msg == "Extra data" else ""
        raise ParityError(f"line {error.lineno}: not JSON ({error.msg}){hint}") from None
    except ValueError:
        raise ParityError(TOO_LONG) from None


class _TextLoader(yaml.SafeLoader):
    """Reads `no` and `1.10` as the texts they are; only null and merge keys keep their meaning."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _yaml(text: str) -> Rows:
    if len(text) > MOST_YAML_BYTES:
        raise ParityError(f"the file is over the limit of {MOST_YAML_BYTES >> 20} MiB for YAML; save it as JSONL")
    try:
        documents = [document for document in load_yaml(text, _TextLoader, MOST_BYTES) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ParityError(f"line {line}: not YAML ({error.problem})") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three for a tag that misfits
        raise ParityError(f"not YAML ({error})") from None
    return _entries(documents[0] if len(documents) == 1 else documents)


def _entries(document: Any) -> Rows:
    """A list of cases, an object with the list under `cases`, or a single case."""
    if isinstance(document, dict):
        document = {_field_name(key): value for key, value in document.items()}.get("cases", [document])
    if not isinstance(document, list):
        raise ParityError('expected a list of cases, or an object with the list under "cases"')
    return ((f"case {number}", entry) for number, entry in enumerate(document, 1))


def _csv(text: str) -> Rows:
    """The header is the first row that names an input. It shows the separator, and whether a space follows each."""
    csv.field_size_limit(MOST_BYTES)
    headers = [found for separator in ",;\t" if (found := _header(text, separator))]
    if not headers:
        problem = f"no header row has one of the columns {', '.join(INPUTS)}"
        raise ParityError(problem if text.strip() else "the file holds no cases")
    header_row, _, separator, spaced, names = min(headers)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number <= header_row or not any(cell.strip() for cell in cells):
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                hint = f'put quotes around a text that holds "{separator}"'
                raise ParityError(f"row {number}: {len(cells)} cells under {len(names)} columns; {hint}")
            yield f"row {number}", dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise ParityError(f"row {number + 1}: not CSV ({error}); check its quotes") from None


def _header(text: str, separator: str) -> tuple[int, int, str, bool, list[str]] | None:
    for number, cells in enumerate(csv.reader(io.StringIO(text), delimiter=separator), 1):
        names = [_field_name(cell.strip(' "')) for cell in cells]
        if set(names) & set(INPUTS):
            for name in Case.model_fields:
                if names.count(name) > 1:
                    raise ParityError(f'row {number}: two columns both mean "{name}"; rename one')
            return number, -len(names), separator, any(cell.startswith(" ") for cell in cells[1:]), names
    return None


READERS: dict[str, Callable[[str], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".csv": _csv,
    ".tsv": _csv,
    ".txt": _lines,
}
