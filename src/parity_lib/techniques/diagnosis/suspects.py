"""Apply suspects to the loaded reference, and read its outputs. Each job takes the runner first."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.trace import DEPTH, ScoringRequest, summarize
from parity_lib.faults import registry
from parity_lib.runtime.logits import kept_logits
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.weights.diffs import TensorDiff, Value
from parity_lib.runtime.weights.loaded import take_tensors
from parity_lib.techniques.diagnosis.evidence import TENSORS, Change


@dataclass(frozen=True)
class Suspect:
    """One that applies to this model, as the search sees it."""

    change: Change
    """Without a value."""
    values: list[Value]
    step: float | None
    setting: str | None
    onset: bool
    any_name: bool
    detects: bool
    layered: bool

    def at(self, value: Value, within: float | None = None) -> Change:
        return self.change.model_copy(update={"value": value, "within": within})


def list_suspects(runner: Runner, added: dict[str, registry.Fault]) -> list[Suspect]:
    found = []
    for name, entry in (registry.suspects() | added).items():
        if entry.applies(runner.model):
            change = Change(suspect=name, claim=entry.claim, own=entry.own(runner.model))
            knob = entry.knob or registry.Knob(lambda site: None, lambda own: ())
            how = (knob.step, knob.setting, knob.onset, knob.any_name, entry.detects, entry.layered)
            found.append(Suspect(change, entry.values(runner.model), *how))
    return found


@dataclass(frozen=True)
class OwnTensors:
    """Those of the candidate that differ, and the folder that has their values."""

    folder: Path
    diffs: list[TensorDiff]


def read_outputs(
    runner: Runner,
    changes: Sequence[Change],
    readers: Sequence[Callable[[Runner], Array]],
    added: dict[str, registry.Fault],
    tensors: OwnTensors | None,
) -> list[Array]:
    """What each reader gives while the reference has these changes."""
    entries = registry.suspects() | added if changes else {}
    with ExitStack() as stack:
        for change in changes:
            if change.suspect == TENSORS and tensors is not None:
                names = [each.name for each in tensors.diffs if each.fate == change.value]
                take_tensors(runner.model, tensors.folder, names, stack)
            else:
                stack.enter_context(entries[change.suspect].planted(runner.model, change.value, change.layer))
        return [read(runner) for read in readers]


def read_logits(runner: Runner, span: ScoringRequest, ids: Array | None) -> Array:
    """The sketch of each row or, given token ids for each row, their log-probabilities."""
    return _reduce(kept_logits(runner, span), ids)


def _reduce(logits: Array, ids: Array | None) -> Array:
    if ids is None:
        trace = summarize(logits, ScoringRequest(()))
        return np.where(trace.usable[:, None], trace.sketch, np.nan).astype(float)
    rows = (special.log_softmax(row.astype(float))[wanted] for row, wanted in zip(logits, ids, strict=True))
    return np.stack(list(rows)).clip(min=-DEPTH)
