"""Which of a kernel's variables are parameters, as the cells that it has run show."""

import ast
import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from parity_lib.common.errors import ParityError, refuse_unknown, suggest
from parity_lib.core.settings import all_parameters

INJECTED = "# Parameters\n"
NEARLY = 0.75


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
    known = [(cell, all_parameters().keys() & assigned(cell)) for cell in history if not cell.startswith(INJECTED)]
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
        if injected.startswith(INJECTED) and all_parameters().keys() & assigned(declared):
            refuse_unknown(dict.fromkeys(assigned(injected)), dict.fromkeys(assigned(declared)))


def refuse_misspelt(declared: Iterable[str], other_cells: Iterable[str]) -> None:
    """A notebook may have parameters of its own. One that is nearly parity's, and that nothing reads, is a slip."""
    words, known = set(re.findall(r"\w+", "\n".join(other_cells))), all_parameters()
    for name in declared:
        if name not in known and name not in words and difflib.get_close_matches(name.lower(), known, cutoff=NEARLY):
            raise ParityError(f'"{name}" is no parameter of parity, and no other cell uses it; {suggest(name, known)}')
