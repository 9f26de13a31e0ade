"""Apply suspects to the loaded reference, and read its outputs. Each job takes the runner first."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from scipy import special

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.evidence.trace import DEPTH, ScoringRequest, summarize
from parity_lib.faults import registry
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.weights.diffs import Value
from parity_lib.runtime.weights.loaded import bare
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
    detects: bool

    def at(self, value: Value, within: float | None = None) -> Change:
        return self.change.model_copy(update={"value": value, "within": within})


def list_suspects(runner: Runner, layer: int | None, added: dict[str, registry.Fault]) -> list[Suspect]:
    found = []
    for name, entry in (registry.suspects() | added).items():
        if entry.applies(runner.model, layer):
            change = Change(suspect=name, claim=entry.claim, own=entry.own(runner.model, layer), layer=layer)
            knob = (entry.knob.step, entry.knob.setting, entry.knob.onset) if entry.knob else (None, None, False)
            found.append(Suspect(change, entry.values(runner.model, layer), *knob, entry.detects))
    return found


def read_outputs(
    runner: Runner,
    changes: Sequence[Change],
    requests: Sequence[tuple[ScoringRequest, Array | None]],
    added: dict[str, registry.Fault],
    tensors: Path | None,
) -> list[Array]:
    """For each span, the sketch of each row or, given token ids for each row, their log-probabilities."""
    entries = registry.suspects() | added
    with ExitStack() as stack:
        for change in changes:
            if change.suspect == TENSORS and tensors is not None:
                _take_tensors(runner.model, tensors, stack)
            else:
                stack.enter_context(entries[change.suspect].planted(runner.model, change.value, change.layer))
        return [_reduce(span_logits(runner, span)[span.start :], ids) for span, ids in requests]


def span_logits(runner: Runner, span: ScoringRequest) -> Array:
    if runner.decide is not None:
        return runner.decide(span.batch)[span.row][span.action][None]
    output = runner.forward(span.ids, span.segments)
    logits = to_float32(getattr(output, "logits", output))
    logits = logits.reshape(-1, logits.shape[-1])
    return np.pad(logits, ((0, 0), (0, 1))) if logits.shape[1] == 1 else logits  # a sigmoid implies a logit of 0


def _reduce(logits: Array, ids: Array | None) -> Array:
    if ids is None:
        trace = summarize(logits, ScoringRequest(()))
        return np.where(trace.usable[:, None], trace.sketch, np.nan).astype(float)
    rows = (special.log_softmax(row.astype(float))[wanted] for row, wanted in zip(logits, ids, strict=True))
    return np.stack(list(rows)).clip(min=-DEPTH)


def _take_tensors(model: Any, folder: Path, stack: ExitStack) -> None:
    """In place, so that tied tensors stay tied."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (path := folder / f"{bare(name)}.safetensors").exists():
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.new_tensor(load_file(path)["value"])
