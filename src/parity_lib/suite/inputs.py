"""The local files that an entry depends on: those that it names, and the modules that they import."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from parity_lib.engines.spec import MODULES, TECHNIQUES
from parity_lib.errors import ParityError
from parity_lib.fingerprints import fingerprint_file, fingerprint_files, fingerprint_value
from parity_lib.report.notebooks import declared_parameters, find_notebook, read_notebook, shipped
from parity_lib.suite.plan import Entry
from parity_lib.workloads.files import read_cases

FUNCTION = re.compile(r"(.+):[A-Za-z_]\w*")
ENGINES = ("candidate", "reference", "engine")
WRITTEN = ("out", "export")
MAGIC = re.compile(r"^\s*[%!].*", re.MULTILINE)
INSTALLED = {"site-packages", "dist-packages"}
MODULE = "module "
"""Starts the label of a module that Python finds through its search path, such as an editable install."""


@dataclass
class Inputs:
    paths: dict[str, Path] = field(default_factory=dict)
    """Files and folders, under a label that is the same on any machine: mostly the path as the entry gives it."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The builds of the installed libraries that the engines and the user's code import."""
    unknown: list[str] = field(default_factory=list)
    """Why something else may have changed unseen."""

    def add(self, path: Path, beside: Path | None = None, label: str | None = None) -> None:
        """With `beside`, it is code, and what it imports is looked for in that folder first."""
        label = label or os.path.normpath(path)
        path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for a name that is no user's)
        if label in self.paths or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a long text)
            return
        self.paths[label] = path
        for file in files_of(path) if beside else ():
            if file.suffix == ".py" and beside:
                self.follow(file.read_bytes(), file.name, beside)

    def follow(self, source: str | bytes, origin: str, beside: Path) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            self.unknown.append(f"what {origin} imports cannot be read")
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.add_module(alias.name, origin, beside)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self.add_module(node.module, origin, beside)

    def add_module(self, dotted: str, origin: str, beside: Path) -> None:
        """The whole of its top package, with the kernels and data in it. Nothing is imported to find it."""
        name = dotted.partition(".")[0]
        near = [folder / name for folder in (beside, Path())]
        for path in near:
            if (path / "__init__.py").is_file() or (path := path.with_suffix(".py")).is_file():
                return self.add(path, beside)
        if name in sys.stdlib_module_names or name in ("parity_lib", "__main__"):
            return None
        if self.add_installed(name, beside):
            return None
        if folders := [path for path in near if path.is_dir()]:
            self.add(folders[0], beside)
        elif not any(_provides(file, name) for file in self.files()):
            self.unknown.append(f'{origin} imports "{name}", which was not found; name its file under "needs"')
        return None

    def add_installed(self, name: str, beside: Path | None = None) -> bool:
        """Whether Python's search path has it."""
        places = _places(name)
        if any(INSTALLED & set(place.parts) for place in places) and name in _distributions():
            self.libraries[f"{MODULE}{name}"] = _build(name)
            return True
        places = [place for place in places if place.resolve() != Path(name).resolve()]  # that one can travel
        for number, place in enumerate(places):
            self.add(place, beside, f"{MODULE}{name}{f' {number}' if number else ''}")
        return bool(places)

    def files(self) -> Iterator[Path]:
        return (file for path in self.paths.values() for file in files_of(path))


def _provides(file: Path, module: str) -> bool:
    """model.safetensors is not the module `model`."""
    return file.suffix in (".py", ".so") and module in (file.name.partition(".")[0], file.parent.name)


def find_inputs(entry: Entry) -> Inputs:
    """Paths are relative to the working directory. What does not exist is left out, but for `needs`."""
    inputs = Inputs()
    for need in entry.needs:
        inputs.add(Path(need), beside=Path(need).parent)
        if os.path.normpath(need) not in inputs.paths:
            raise ParityError(f'it needs "{need}", which does not exist')
    notebook = read_notebook(find_notebook(entry.notebook))
    if entry.notebook not in shipped():
        inputs.add(Path(entry.notebook))
        for cell in notebook.cells:
            if cell.cell_type == "code":
                inputs.follow(MAGIC.sub("", cell.source), Path(entry.notebook).name, Path())
    for name, value in (declared_parameters(notebook) | entry.parameters).items():
        for module in TECHNIQUES.get(name, ()):
            inputs.add_installed(module)
        for text in _texts(value) if name not in WRITTEN else ():
            _add_named(inputs, name, text)
    for word in (word for command in (*entry.prepare, entry.serve) for word in command):
        if word.endswith(".py") or (not word.startswith("/") and os.path.isfile(word)):  # noqa: PTH113
            inputs.add(Path(word), beside=Path(word).parent)
    return inputs


def _add_named(inputs: Inputs, name: str, text: str) -> None:
    engine = name in ENGINES
    if engine and (kind := text.partition("+")[0]) in MODULES:
        for module in MODULES[kind]:  # the library may be the very thing that is being worked on
            inputs.add_installed(module)
        return
    function = FUNCTION.fullmatch(text)
    source = function[1] if function else text
    if source.endswith(".py"):
        inputs.add(Path(source), beside=Path(source).parent)
    elif engine and function and all(part.isidentifier() for part in source.split(".")):
        inputs.add_module(source, name, Path())
    elif os.path.normpath(text) not in (".", "..", "/", "~"):  # a separator or a stop text, and not the whole disk
        inputs.add(Path(text))
    if name == "workload" and (path := inputs.paths.get(os.path.normpath(text))):
        with suppress(ParityError):  # the run itself says what is wrong with it
            for grammar in {case.grammar for case in read_cases(path) if isinstance(case.grammar, str)}:
                if Path(grammar).suffix:
                    inputs.add(Path(text).parent / grammar)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _places(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]


@cache
def _distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _build(name: str) -> str:
    """The version, and a digest of the installer's hashes: a fork or a local package changes under one version."""
    found = [metadata.distribution(library) for library in sorted(set(_distributions()[name]))]
    records = [line for each in found for line in (each.read_text("RECORD") or "").splitlines()]
    hashes = sorted(line for line in records if line.startswith(name) and not re.search(r"\.pyc,|\.dist-info/", line))
    return f"{found[0].version} ({fingerprint_value(hashes)[:12]})"


def files_of(path: Path) -> list[Path]:
    """Of a folder, all but the hidden files and Python's bytecode. Links are followed, as a loader follows them."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    found, seen = [], set()
    for folder, folders, names in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = [
            name
            for name in sorted(folders)
            if name[0] != "." and name != "__pycache__" and os.path.realpath(Path(folder, name)) not in seen
        ]
        found += [Path(folder, name) for name in sorted(names) if name[0] != "." and Path(folder, name).is_file()]
    return found


def fingerprint_path(path: Path) -> str:
    return fingerprint_file(path) if path.is_file() else fingerprint_files(path, files_of(path))
