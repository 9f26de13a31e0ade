"""The local files and the libraries that a user's code depends on, found without running it."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from parity_lib.common.fingerprints import fingerprint_file, fingerprint_files, fingerprint_value

MAGIC = re.compile(r"^\s*[%!].*", re.MULTILINE)


INSTALLED = {"site-packages", "dist-packages"}


MODULE = "module "
"""Starts the label of a module that Python finds through its search path, such as an editable install."""


@dataclass
class Dependencies:
    paths: dict[str, Path] = field(default_factory=dict)
    """Files and folders, under a label that is the same on any machine: mostly the path as the entry gives it."""
    installed: set[str] = field(default_factory=set)
    """The installed libraries that the engines and the user's code import."""
    unknown: list[str] = field(default_factory=list)
    """Why something else may have changed unseen."""

    @property
    def libraries(self) -> dict[str, str]:
        """The build of each of those."""
        return {f"{MODULE}{name}": _build(name) for name in self.installed}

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
        for node in statements(tree):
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
        if any(INSTALLED & set(place.parts) for place in places) and _is_distributed(name):
            self.installed.add(name)
            return True
        places = [place for place in places if place.resolve() != Path(name).resolve()]  # that one can travel
        for number, place in enumerate(places):
            self.add(place, beside, f"{MODULE}{name}{f' {number}' if number else ''}")
        return bool(places)

    def files(self) -> Iterator[Path]:
        return (file for path in self.paths.values() for file in files_of(path))


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth, without the expressions in them."""
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        for each in getattr(node, name, ()):
            yield each
            yield from statements(each)


def _provides(file: Path, module: str) -> bool:
    """model.safetensors is not the module `model`."""
    return file.suffix in (".py", ".so") and module in (file.name.partition(".")[0], file.parent.name)


def _places(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]


def _is_distributed(name: str) -> bool:
    """Most libraries go by their module's name, which saves reading every library's list of files."""
    return any(metadata.distributions(name=name)) or name in _distributions()


@cache
def _distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _build(name: str) -> str:
    """The version, and a digest of the installer's hashes: a fork or a local package changes under one version."""
    found = [metadata.distribution(library) for library in sorted(set(_distributions().get(name, [name])))]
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
