"""Workloads: the cases that both sides run."""

from pathlib import Path

from parity_lib.common.errors import ParityError, suggest
from parity_lib.common.privacy import public_name
from parity_lib.workloads.built_in import BUILT_IN, decode_enough
from parity_lib.workloads.cases import Case, Workload
from parity_lib.workloads.fields import Remarks
from parity_lib.workloads.files import read_cases
from parity_lib.workloads.spread import spread

__all__ = ["Case", "Workload", "load_workload", "locate_workload"]


def locate_workload(name: str) -> Path | None:
    """The user's file, or None for a built-in workload."""
    if name in BUILT_IN:
        return None
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or path.is_dir():
        raise ParityError(f'workload "{name}" is not a file; a path is relative to the working directory')
    raise ParityError(f'workload "{name}" is neither a file nor built in; {suggest(name, BUILT_IN)}')


def load_workload(name: str | Path, limit: int | None = None, seed: int = 0) -> Workload:
    """A built-in workload or a file of cases, thinned to `limit` cases that keep its spread of lengths and types."""
    path, remarks = locate_workload(str(name)), Remarks()
    cases = BUILT_IN[str(name)]() if path is None else read_cases(path, remarks)
    kept = spread(cases, limit, seed)
    kept = kept if path else decode_enough(kept)
    return Workload(name=public_name(str(name)), cases=kept, available=len(cases), notes=remarks.notes)
