"""Make a twin in a folder: all of it or none, and over nothing but an earlier twin."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity_lib.common.digests import digest_files
from parity_lib.common.errors import ParityError
from parity_lib.common.folders import publishing_lock
from parity_lib.common.privacy import public_name
from parity_lib.core.plugins import engines
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.runner import Runner

RECORD, WRITTEN = "miniature.json", "written_by_parity"


def miniature(
    model: str | Path,
    out: str | Path,
    *,
    seed: int = 0,
    changes: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a tiny checkpoint with random weights and the architecture of `model`, and return its folder.

    `model` is a hub name, a folder with a config.json, or a `model_type` of transformers. No weights are read.
    `changes` are fields to set in the small config.
    """
    engines()[TORCH.kind].require()
    name, folder = str(model), Path(out).expanduser()
    _replaceable(folder)
    with tempfile.TemporaryDirectory(prefix="parity-") as stage, open_worker(TORCH, public_name(name)) as worker:
        source = str(Path(name).expanduser().resolve()) if Path(name).expanduser().exists() else name
        parameters = worker.apply(_build, source, Path(stage), seed, dict(changes or {}), trust_remote_code)
        files = sorted(Path(stage).iterdir())
        record = {"of": public_name(name), "seed": seed, "parameters": parameters}
        with publishing_lock():
            for file in _replaceable(folder):
                file.unlink()
            folder.mkdir(parents=True, exist_ok=True)
            (folder / RECORD).write_text(json.dumps(record | {WRITTEN: digest_files(Path(stage), files)}, indent=1))
            for file in files:
                shutil.move(file, folder / file.name)
    return folder


def _build(_: Runner, *arguments: Any) -> int:
    from parity_lib.miniatures.build import build  # it imports torch

    return build(*arguments)


def _replaceable(folder: Path) -> list[Path]:
    """The files of the twin that is there. One that was edited is the user's."""
    if folder.exists() and not folder.is_dir():
        raise ParityError(f'"{folder}" is a file; give a new or empty folder')
    files = sorted(folder.glob("[!.]*"))
    try:
        written = json.loads((folder / RECORD).read_bytes())[WRITTEN]
        files.remove(folder / RECORD)
    except (OSError, ValueError, KeyError, TypeError):
        written = {}
    for file in files:
        if file.name not in written or digest_files(folder, [file])[file.name] != written[file.name]:
            raise ParityError(f'"{file}" is in the way and parity did not write it; give a new or empty folder')
    return files
