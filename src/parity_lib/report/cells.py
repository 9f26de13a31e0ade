"""Which of a kernel's variables are parameters, as the cells that it has run show."""

import ast
import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from parity_lib.errors import ParityError, suggest
from parity_lib.settings import Settings, refuse_unknown

INJECTED = "# Parameters\n"
NEARLY = 0.8


def literals(source: str) -> dict[str, Any]:
    """The names that a parameters cell sets. A value derived there would keep its default when another is injected."""
    found = {}
    try:
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    found[name] = _literal(value)
                case _:
                    raise SyntaxError("not an assignment", ("", statement.lineno, 0, ""))
    except SyntaxError as error:
        raise ParityError(
            f"line {error.lineno} of the parameters cell is not `name = literal`; derive values in a later cell"
        ) from None
    return found


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise SyntaxError("not a literal", ("", node.lineno, 0, "")) from None


def assigned(source: str) -> list[str]:
    """The names that a cell sets."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return []
    names = []
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()):
                names.append(name)
    return names


def parameter_cells(history: Sequence[str]) -> list[str]:
    """A kernel sees no tags. So these are the cells that set the most parameters, each in its latest version."""
    known = [(cell, Settings.model_fields.keys() & assigned(cell)) for cell in history if not cell.startswith(INJECTED)]
    most = max((len(names) for _, names in known), default=0)
    cells, seen = [], set[str]()
    for cell, names in reversed(known):
        if names and 2 * len(names) >= most and not names & seen:
            cells.append(cell)
            seen |= names
    return cells


def literal_names(history: Sequence[str]) -> list[str]:
    """Those of the parameter cells that hold nothing but `name = literal`."""
    names: list[str] = []
    for cell in parameter_cells(history):
        with suppress(ParityError):
            names += literals(cell)
    return names


def refuse_injected(history: Sequence[str]) -> None:
    """papermill only warns of a parameter that the notebook lacks. Its cell follows the one that declares them."""
    for declared, injected in pairwise(history):
        if injected.startswith(INJECTED) and Settings.model_fields.keys() & assigned(declared):
            refuse_unknown(dict.fromkeys(assigned(injected)), dict.fromkeys(assigned(declared)))


def misspelt(names: Iterable[str]) -> list[str]:
    """Those that are nearly the name of a parameter."""
    return [name for name in names if difflib.get_close_matches(name.lower(), Settings.model_fields, cutoff=NEARLY)]


def refuse_unused(declared: Iterable[str], other_cells: Iterable[str]) -> None:
    """A notebook may have parameters of its own. One that nothing reads would be ignored in silence."""
    words = set(re.findall(r"\w+", "\n".join(other_cells)))
    for name in declared:
        if name not in Settings.model_fields and name not in words:
            raise ParityError(
                f'"{name}" is no parameter of parity, and no other cell uses it; {suggest(name, Settings.model_fields)}'
            )
