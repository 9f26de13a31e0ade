"""The grammar that each case is decoded under: built-in JSON, a JSON schema, a regular expression or EBNF."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from parity_lib.common.errors import ParityError
from parity_lib.workloads.cases import Case, Workload
from parity_lib.workloads.files import read_text

Kind = Literal["json", "schema", "regex", "ebnf"]
FREE = "free"
PREFIXES: dict[str, Kind] = {"schema": "schema", "regex": "regex", "ebnf": "ebnf"}
SUFFIXES: dict[str, Kind] = {".json": "schema", ".regex": "regex", ".ebnf": "ebnf", ".gbnf": "ebnf"}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
FORMS = f"json, a JSON schema, regex:PATTERN, ebnf:RULES, or a file that ends in {', '.join(SUFFIXES)}"


class Grammar(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Kind
    text: str = ""


def read_grammar(given: Any, folder: Path = Path()) -> Grammar:
    """A grammar in any of the forms that a parameter or a case gives it in. A path is relative to `folder`."""
    if isinstance(given, dict):
        return _checked("schema", json.dumps(given))
    if not isinstance(given, str):
        raise ParityError(f"expected {FORMS}, and got {given!r}")
    prefix, colon, rest = given.partition(":")
    if given.strip().lower() == "json":
        return Grammar(kind="json")
    if given.lstrip().startswith("{"):
        return _checked("schema", given)
    if colon and prefix in PREFIXES:
        return _checked(PREFIXES[prefix], rest)
    if "::=" in given:
        return _checked("ebnf", given)
    path = folder / Path(given).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise ParityError(f'"{given}" is not a grammar; give {FORMS}')
    if not path.is_file():
        raise ParityError(f'"{given}" is not a file')
    try:
        return _checked(SUFFIXES[path.suffix.lower()], read_text(path).rstrip("\n"))
    except ParityError as error:
        raise ParityError(f"{path.name}: {error}") from None


def assign_grammars(workload: Workload, given: Any, source: Path | None) -> list[Grammar | None]:
    """For each case: nothing if it is free, or else the `given` grammar, or else its own, or else JSON."""
    try:
        common = None if given is None else read_grammar(given)
    except ParityError as error:
        raise ParityError(f'parameter "grammar": {error}') from None
    grammars = []
    for case in workload.cases:
        try:
            grammars.append(None if case.grammar == FREE else common or _own(case, source))
        except ParityError as error:
            raise ParityError(f'the grammar of case "{case.id}": {error}') from None
    return grammars


def _own(case: Case, source: Path | None) -> Grammar:
    named = [f"{kind}:{text}" for kind in ("regex", "ebnf") if (text := getattr(case, kind)) is not None]
    given = named + ([] if case.grammar is None else [case.grammar])
    if len(given) > 1:
        raise ParityError('a case takes one of "grammar", "regex" and "ebnf"')
    if isinstance(case.grammar, dict) and source and source.suffix.lower() in (".yaml", ".yml"):
        raise ParityError("a YAML workload keeps numbers as text, so write the schema as JSON in quotes, or as a file")
    return read_grammar(given[0] if given else "json", source.parent if source else Path())


def _checked(kind: Kind, text: str) -> Grammar:
    """xgrammar finds the mistakes of a pattern or of rules when it compiles them, but passes over a schema's."""
    if not text.strip():
        raise ParityError(f"the {kind} is empty")
    if kind == "schema":
        try:
            schema_validator(text)
        except RecursionError:
            raise ParityError("the schema is nested too deeply") from None
    return Grammar(kind=kind, text=text)


@lru_cache
def schema_validator(text: str) -> Any:
    """Its registry is empty and cannot retrieve, so that no schema can make it open a file or an address."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        raise ParityError(f"the schema is not JSON: {error.msg} (line {error.lineno}, column {error.colno})") from None
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ParityError('a schema is a JSON object, and its "$schema", if it has one, is text')
    validator = validators.validator_for(schema, default=Draft202012Validator)
    try:
        validator.check_schema(schema)
    except SchemaError as error:
        raise ParityError(f"the schema is not valid at {error.json_path}: {error.message}") from None
    registry: Any = Registry()
    for reference in _references(schema):
        if not reference.startswith("#"):
            raise ParityError(
                f'the schema refers to "{reference}", and parity fetches nothing; copy that schema into "$defs"'
            )
        try:
            registry.with_resource("", DRAFT202012.create_resource(schema)).resolver().lookup(reference)
        except (Unresolvable, ValueError, TypeError):
            raise ParityError(f'the schema refers to "{reference}", which it does not hold') from None
    return validator(schema, registry=registry)


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in REFERENCES if isinstance(value.get(key), str))
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from _references(part)
