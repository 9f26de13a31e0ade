"""The files that a proof covers: all of a folder, with nothing that leads out of it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from parity_lib.common.digests import Stamp, digest_files, stamp
from parity_lib.common.documents import read_json
from parity_lib.common.errors import ParityError
from parity_lib.common.folders import staged

MANIFEST, BINDING = "native_manifest.json", "native_binding.json"
PROOFS = {False: "equivalence.json", True: "equivalence-mtp.json"}
"""With MTP off, and on."""
RECORDS = (MANIFEST, BINDING, *PROOFS.values())
PARTIAL = ".parity-partial"
UNREAD = (".git", ".cache", ".DS_Store", PARTIAL)
"""What other programs keep at the top of a folder, and no runtime loads."""
NOT_WEIGHTS = (".json", ".jinja", ".md", ".model", ".py", ".tiktoken", ".txt", ".yaml", ".yml")
MOST_FILES, MOST_NAMED = 100_000, 5


@dataclass(frozen=True)
class Pins:
    """A folder as it was when it was hashed."""

    folder: Path
    digests: dict[str, str]
    stamps: dict[str, Stamp]

    @classmethod
    def of(cls, folder: Path) -> Self:
        stamps = _stamps(folder)
        pins = cls(folder, digest_files(folder, (folder / name for name in stamps)), stamps)
        if touched := pins.touched():
            raise ParityError(f'"{folder}" is being written to ({touched}); wait until that has ended')
        return pins

    @staticmethod
    def names(folder: Path) -> list[str]:
        return list(_stamps(folder))

    def touched(self) -> str:
        """What has been written to since, whatever it holds now."""
        return differences(self.stamps, _stamps(self.folder))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Each file that was changed, removed or added, by name. Empty if there is none."""
    found = [f"{name} was changed" for name in sorted(then) if name in now and now[name] != then[name]]
    found += [f"{name} was removed" for name in sorted(then.keys() - now.keys())]
    found += [f"{name} was added" for name in sorted(now.keys() - then.keys())]
    more = f", and {len(found) - MOST_NAMED:,} more" if len(found) > MOST_NAMED else ""
    return ", ".join(each if each.isprintable() else ascii(each) for each in found[:MOST_NAMED]) + more


def _stamps(folder: Path) -> dict[str, Stamp]:
    found = {}
    for path in _walk(folder, folder):
        if (name := path.relative_to(folder).as_posix()) not in RECORDS:
            found[name] = stamp(path)
        if len(found) > MOST_FILES:
            raise ParityError(f'"{folder}" holds over {MOST_FILES:,} files; give the checkpoint a folder of its own')
    return found


def _walk(root: Path, folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if folder == root and path.name in UNREAD:
            continue
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            raise ParityError(
                f'{path.relative_to(root)} in "{root}" is a link to something other than a file of that folder; a '
                "checkpoint must be self-contained, so copy it with cp -RL"
            )
        if path.is_dir():
            yield from _walk(root, path)
        elif path.is_file():
            yield path
        else:
            raise ParityError(f'{path.relative_to(root)} in "{root}" is not a regular file; remove it')


def is_weights(name: str) -> bool:
    return Path(name).suffix not in NOT_WEIGHTS and not Path(name).name.startswith((".", "LICENSE", "NOTICE"))


def refuse_escape(name: str, where: str) -> None:
    if name.startswith(("/", "~")) or ".." in name.replace("\\", "/").split("/") or "\0" in name:
        raise ParityError(f"{where} names {name!r}, which is outside its folder")


def require_self_contained(pins: Pins) -> None:
    """Loaders follow the file names that an index or a config gives, wherever those lead."""
    folder, names = pins.folder, pins.digests
    if not any(is_weights(name) and pins.stamps[name].size for name in names):
        raise ParityError(f'"{folder}" holds no weights')
    if "adapter_config.json" in names:
        raise ParityError(f'"{folder}" has an adapter_config.json, which draws on a model elsewhere; merge the adapter')
    for name in names:
        for target in _targets(folder, name):
            refuse_escape(target, f'{name} in "{folder}"')
            if os.path.lexists(path := (folder / name).parent / target) and str(path.relative_to(folder)) not in names:
                raise ParityError(f'{name} in "{folder}" names {target!r}, which no proof covers; move that file')


def _targets(folder: Path, name: str) -> set[str]:
    if not (name.endswith(".index.json") or name in ("config.json", "tokenizer_config.json")):
        return set()
    try:
        document = read_json(folder / name)
    except ParityError:  # nor could a loader follow it anywhere
        return set()
    document = document if isinstance(document, dict) else {}
    mapped, listed = document.get("weight_map"), document.get("fast_tokenizer_files")
    values = [*(mapped.values() if isinstance(mapped, dict) else ()), *(listed if isinstance(listed, list) else ())]
    # Old tokenizers' configs keep paths of the machine that saved them, which lead nowhere.
    values += [
        value
        for key, value in document.items()
        if key.endswith(("_file", "transformers_weights")) and os.path.lexists(folder / str(value))
    ]
    return {value for value in values if isinstance(value, str) and value}


def write_record(folder: Path, name: str, data: bytes) -> None:
    """Whole or not at all."""
    with staged(folder / PARTIAL, [(name, [data])]) as stage:
        (stage / name).replace(folder / name)
