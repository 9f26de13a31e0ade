"""The fingerprint of code, by what it does: comments, docstrings and layout play no part."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from parity_lib.common.defaults import DEFAULT_REFERENCE
from parity_lib.common.digests import Stamp, stamp
from parity_lib.common.fingerprints import PACKAGE, fingerprint_file, fingerprint_value
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import techniques
from parity_lib.core.plugins import engine_named, engines
from parity_lib.core.verdicts import RULES
from parity_lib.report.dependencies import statements

ALWAYS = ("core", "runtime", "workloads")
VIEWS = ("display/*", "techniques/*/views.py", "techniques/*/tables.py", "common/progress.py")
"""The files that only show things."""


def meaning(node: Any) -> Any:
    """A syntax tree as plain values. Empty fields are left out, since versions of Python differ in those."""
    if isinstance(node, ast.AST):
        found: list[Any] = [type(node).__name__]
        for name in node._fields:
            if name != "ctx" and (value := getattr(node, name)) is not None and value != []:
                found.append([name, meaning(value)])
        return found
    return [meaning(each) for each in node if not _is_docstring(each)] if isinstance(node, list) else repr(node)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def fingerprint_cells(notebook: Any) -> str:
    def cell(source: str) -> Any:
        try:
            return meaning(ast.parse(source))
        except (SyntaxError, ValueError):  # such as one of IPython's magics
            return source

    return fingerprint_value([cell(each.source) for each in notebook.cells if each.cell_type == "code"])


def code_sources(result: Result) -> dict[str, Any]:
    """What verdict.json says of parity's code: the parts that had a say in this verdict, and their fingerprint."""
    evidence, sources = result.evidence, {check.source for check in result.checks}
    used = [each for each in techniques() if each.name in sources or each.took_part(evidence)]
    sides = [engine_named(side.engine) for side in (evidence.candidate, evidence.reference)]
    # A user's function may return any module that an engine can drive.
    drivers = [each for each in engines().values() if each in sides or (each.adopts and None in sides)]
    parts = {*ALWAYS, f"engines/{DEFAULT_REFERENCE}", *(f"engines/{each.name}" for each in drivers)}
    parts |= {part for each in used for part in (f"techniques/{each.name}", *each.uses)}
    parts |= {"report/saved"} if evidence.imported else set()
    return {"code": fingerprint_parts(parts), "parts": sorted(parts), "rules": RULES}


def fingerprint_parts(parts: Iterable[str]) -> str:
    """Of these folders of the package, and of the modules that they import."""
    waiting, found = [file for part in parts for file in _files(part)], dict[str, str]()
    while waiting:
        file = waiting.pop()
        name = file.relative_to(PACKAGE)
        if name.as_posix() not in found and not any(map(name.match, VIEWS)):
            found[name.as_posix()], imported = _read(file, stamp(file))
            waiting += imported
    return fingerprint_value(found)


def _files(part: str) -> Iterator[Path]:
    place = PACKAGE / part
    if ".." not in Path(part).parts and place.is_relative_to(PACKAGE):
        yield from (
            file for file in (place.with_suffix(".py"), *place.rglob("*.py"), *place.rglob("*.yaml")) if file.is_file()
        )


@cache
def _read(file: Path, _: Stamp) -> tuple[str, list[Path]]:
    """Its fingerprint, and the package's files that it imports."""
    if file.suffix != ".py":
        return fingerprint_file(file), []
    tree, names = ast.parse(file.read_bytes()), []
    for node in statements(tree):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(f"{PACKAGE.name}."):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    files = (PACKAGE.joinpath(*name.split(".")[1:]).with_suffix(".py") for name in names)
    return fingerprint_value(meaning(tree)), [each for each in files if each.is_file()]
