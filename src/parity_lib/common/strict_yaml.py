"""YAML without its traps: a scalar stays the text that was written, a key occurs once, and aliases have a limit."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml

from parity_lib.common.errors import ParityError

MOST_DEPTH = 64
TOO_DEEP = f"its values are nested more than the limit of {MOST_DEPTH} levels"
MOST_EXPANDED = 2**20
"""Characters, once each alias stands for what it names."""
NODE_COST = 16
NULLS = ("", "~", "null", "Null", "NULL")
MERGE = "<<"
JSON_LITERAL = re.compile(r"true|false|True|False|TRUE|FALSE|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
UNTAGGED = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")}


class Bare(str):
    """A scalar that was written without quotes."""


class Fields(dict[str, Any]):
    """A mapping that knows its line."""

    line = 1


def parse(text: str) -> Any:
    """Lists, `Fields`, texts and None."""
    with _explained():
        root = yaml.compose(text, yaml.BaseLoader)
    return None if root is None else _Walk(MOST_EXPANDED).value(root, 0)


def parse_all(text: str, most: int) -> list[Any]:
    """Each document. Together they may expand to `most` characters."""
    with _explained():
        roots = list(yaml.compose_all(text, yaml.BaseLoader))
    walk = _Walk(most)
    return [walk.value(root, 0) for root in roots]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ParityError(
            f"line {line}: not YAML ({', '.join(filter(None, [error.context, error.problem]))})"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two come from an escape such as \UFFFFFFFF
        raise ParityError(f"not YAML ({str(error).splitlines()[0]})") from None
    except RecursionError:
        raise ParityError(TOO_DEEP) from None


class _Walk:
    def __init__(self, most: int) -> None:
        self.most, self.size = most, 0
        self.built: dict[tuple[int, int], tuple[Any, int]] = {}
        """The value and the size of a node at a depth, so that an alias is counted in full and built once."""

    def value(self, node: yaml.Node, depth: int) -> Any:
        key, before = (id(node), depth), self.size
        if key not in self.built:
            value = self.build(node, depth)
            own = NODE_COST + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self.built[key] = value, self.size - before + own
        value, size = self.built[key]
        self.size = before + size
        if self.size > self.most:
            raise ParityError(f"with its aliases written out, it is over the limit of {self.most >> 20} MiB")
        return value

    def build(self, node: yaml.Node, depth: int) -> Any:
        if depth > MOST_DEPTH:
            raise _refusal(node, f"{TOO_DEEP}, or an alias holds itself")
        if node.tag not in UNTAGGED:
            raise _refusal(node, "tags such as !!int are not read; a value takes the type of its field")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self.fields(node, depth + 1)
        if re.search("[\0\ud800-\udfff]", node.value):
            raise _refusal(node, "an escape stands for no character of text")
        if getattr(node, "style", None):
            return node.value
        return None if node.value in NULLS else Bare(node.value)

    def fields(self, node: yaml.MappingNode, depth: int) -> Fields:
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a key must be text; put quotes around a value that starts with {")
            self.value(key, depth)
            if key.value in own:
                raise _refusal(key, f'"{key.value}" is given twice; remove one')
            own[key.value] = self.value(value, depth)
        merged = own.pop(MERGE, [])
        found = Fields()
        found.line = node.start_mark.line + 1
        for other in reversed(merged if isinstance(merged, list) else [merged]):
            if not isinstance(other, dict):
                raise _refusal(node, f"{MERGE} takes a mapping, or a list of them")
            found.update(other)
        found.update(own)
        return found


def _refusal(node: yaml.Node, problem: str) -> ParityError:
    return ParityError(f"line {node.start_mark.line + 1}: {problem}")


def as_parameter(value: Any) -> Any:
    """A scalar is text, as on the command line. Inside a list or a mapping, JSON's numbers and booleans are read."""
    return str(value) if isinstance(value, str) else typed(value)


def typed(value: Any) -> Any:
    """In Python's own types, with the numbers and booleans that were written without quotes."""
    return _rebuilt(value, _literal)


def as_text(value: Any) -> Any:
    """In Python's own types, with every scalar of YAML's as text."""
    return _rebuilt(value, str)


def _rebuilt(value: Any, read: Callable[[Bare], Any]) -> Any:
    if isinstance(value, list):
        return [_rebuilt(item, read) for item in value]
    if isinstance(value, dict):
        return {key: _rebuilt(item, read) for key, item in value.items()}
    return read(value) if isinstance(value, Bare) else value


def _literal(value: Bare) -> Any:
    if JSON_LITERAL.fullmatch(value):
        with suppress(ValueError):
            if math.isfinite(literal := json.loads(value.lower())):
                return literal
    return str(value)
