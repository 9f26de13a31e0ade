"""The logits of whatever drafts for the candidate, so that a sample can be tested for a bias toward it."""

from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

from safetensors.numpy import load_file, save_file

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.records import SequenceOutput
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.runtime.logits import all_logits, fit
from parity_lib.runtime.runner import Runner


def score_drafter(runner: Runner, span: ScoringRequest, vocab_size: int, path: Path) -> None:
    assert runner.draft_logits is not None
    logits = all_logits(runner.draft_logits, list(span.ids))[span.start :]
    save_file({"logits": fit(logits, vocab_size)}, path)


def drafter_path(folder: Path, number: int) -> Path:
    return folder / f"drafter-{number}.safetensors"


def drafter_logits(folder: Path | None, items: list[SequenceOutput]) -> Iterator[Array | None]:
    """For each generation, if the candidate's drafter scored them all."""
    paths = [drafter_path(folder, item.key) for item in items] if folder else []
    if paths and all(path.exists() for path in paths):
        return (load_file(path)["logits"] for path in paths)
    return repeat(None, len(items))
