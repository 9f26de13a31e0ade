"""Whether a finished output fits its grammar, by parsers that share nothing with xgrammar."""

import json
import re
from functools import lru_cache
from typing import Any

import lark
import regex
from referencing.exceptions import Unresolvable

from parity_lib.techniques.grammar.evidence import Ending
from parity_lib.techniques.grammar.grammars import Grammar, schema_validator

REGEX_SECONDS = 5.0
LONGEST_DETAIL = 160
SPACES = r"\s\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
CLASS = r"\[(?:\\.|[^\]\\])*\]"
EBNF_PART = re.compile(
    rf"""(?P<skipped>\s+|\#[^\n]*) | (?P<head>[A-Za-z_][\w.-]*)\s*::= | (?P<name>[A-Za-z_][\w.-]*)
    | "(?P<text>(?:\\.|[^"\\])*)" | (?P<set>{CLASS}) | \{{\s*(?P<least>\d+)\s*(?:(?P<comma>,)\s*(?P<most>\d*)\s*)?\}}
    | (?P<ahead>\(=) | (?P<mark>[()|*+?]) | (?P<unknown>.)""",
    re.VERBOSE,
)
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]+|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|(.)", re.DOTALL)
CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


class _UnreadableError(Exception):
    """The grammar uses what this parser lacks."""


def parse(grammar: Grammar, text: str) -> Ending:
    try:
        problem = {"json": _json, "schema": _json, "regex": _regex, "ebnf": _ebnf}[grammar.kind](grammar.text, text)
    except (
        _UnreadableError,
        re.error,
        regex.error,
        lark.GrammarError,
        Unresolvable,
        TimeoutError,
        RecursionError,
    ) as error:
        return Ending(state="unparsed", detail=str(error)[:LONGEST_DETAIL])
    return Ending(state="valid") if problem is None else Ending(state="invalid", detail=problem[:LONGEST_DETAIL])


def _not_json(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _json(schema: str, text: str) -> str | None:
    try:
        value = json.loads(text, parse_constant=_not_json)
    except ValueError as error:
        return str(error)
    errors = schema_validator(schema).iter_errors(value) if schema else []
    return next((f"{error.json_path}: {error.message}" for error in errors), None)


def _regex(pattern: str, text: str) -> str | None:
    """In xgrammar's dialect, a dot takes a newline, and only the class of spaces reaches beyond ASCII."""

    def escape(match: re.Match[str], spaces: str) -> str:
        return f"\\U{int(match[1], 16):08x}" if match[1] else spaces if match[0] == r"\s" else match[0]

    def part(match: re.Match[str]) -> str:
        spaces = SPACES if match[0].startswith("[") else f"[{SPACES}]"
        return re.sub(r"\\u\{([0-9a-fA-F]+)\}|\\.", lambda found: escape(found, spaces), match[0])

    own = re.sub(rf"\\u\{{\w+\}}|\\.|{CLASS}", part, pattern)
    matched = regex.fullmatch(own, text, regex.ASCII | regex.DOTALL, timeout=REGEX_SECONDS)
    return None if matched else "it does not match the pattern"


def _ebnf(rules: str, text: str) -> str | None:
    try:
        _earley(rules).parse(text)
    except lark.UnexpectedEOF:
        return "it ends before the rules do"
    except lark.UnexpectedInput as error:
        return f"no rule goes on at character {error.pos_in_stream}"
    return None


@lru_cache(64)
def _earley(rules: str) -> Any:
    """The rules in lark's notation. Each terminal is one character, so that no lexer chooses for the parser."""
    numbers = {"root": 0}
    lines: list[list[str]] = []
    opened: list[int] = []
    for part in EBNF_PART.finditer(rules):
        name = part["head"] or part["name"]
        rule = f"r{numbers.setdefault(name, len(numbers))}" if name else ""
        if part["head"]:
            lines.append([f"{rule}:"])
        elif part["unknown"] or not (lines or part["skipped"]):
            raise _UnreadableError(f'the parser does not know "{part[0]}" in EBNF')
        elif not part["skipped"]:
            _extend(lines[-1], opened, part, rule)
    return lark.Lark("\n".join(["nothing:", *map(" ".join, lines)]), start="r0", ambiguity="forest")


def _extend(line: list[str], opened: list[int], part: re.Match[str], rule: str) -> None:
    """Each entry of `line` is one whole element, so that a repeat applies to the last."""
    if rule:
        line.append(rule)
    elif part["text"] is not None:
        characters = [f"/{_code(found)}/" for found in ESCAPE.finditer(part["text"])]
        line.append(f"({' '.join(characters) or 'nothing'})")
    elif part["set"]:
        line.append(_character_set(part["set"][1:-1]))
    elif part["least"]:
        least, most = part["least"], part["most"] if part["comma"] else part["least"]
        line[-1] = f"({line[-1]}~{least}..{most})" if most else f"({line[-1]}~{least} {line[-1]}*)"
    elif part[0] in ("(", "(="):
        opened.append(len(line))
        line.append(part[0])
    elif part[0] == ")":
        start = opened.pop()
        # A lookahead only tells xgrammar what will follow, to save it work.
        line[start:] = [] if line[start] == "(=" else [f"({' '.join(line[start + 1 :]) or 'nothing'})"]
    elif part[0] == "|":
        line.append("|")
    else:
        line[-1] = f"({line[-1]}{part[0]})"


def _character_set(inside: str) -> str:
    negated = inside.startswith("^")
    members = "".join("-" if found[2] == "-" else _code(found) for found in ESCAPE.finditer(inside[negated:]))
    return f"/[{'^' * negated}{members}]/" if members else r"/[\s\S]/" if negated else r"/[^\s\S]/"


def _code(found: re.Match[str]) -> str:
    """One character, as lark's patterns take it: lark reads hexadecimal escapes itself, and leaves octal ones to re."""
    escaped = found[1] or ""
    code = int(escaped[1:], 16) if len(escaped) > 1 else ord(found[2] or CONTROLS.get(escaped, escaped))
    return f"\\{code:03o}" if code < 128 else f"\\U{code:08x}"
