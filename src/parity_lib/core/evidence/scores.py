"""One path's result on one span, as a file: its trace, and its logits or its errors."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.trace import Errors, ScoringRequest, Trace, compare, estimate, summarize

NOT_BY_ROW = {"option_logits": np.empty(0)}
WORTH_A_THREAD = 2**20


class Scores:
    """Everything but the logits is read once and kept; the logits are read when asked for, and not kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "np") as file:
            self.notes = notes = file.metadata()
        self.digest: str = notes["digest"]
        self.missing_rows, self.stride = int(notes["missing_rows"]), int(notes["stride"])

    def _read(self, *names: str) -> dict[str, Array]:
        with safe_open(self.path, "np") as file:
            return {name: file.get_tensor(name) for name in names}

    @cached_property
    def trace(self) -> Trace:
        return Trace(**self._read(*Trace.model_fields))

    @cached_property
    def errors(self) -> Errors:
        return Errors(**self._read(*Errors.model_fields))

    @property
    def logits(self) -> Array:
        """Those of the rows that are kept whole."""
        return self._read("logits")["logits"]

    def against(self, reference: "Scores") -> Errors:
        return _errors(reference, self.logits, self.trace, self.stride)


def _whole(rows: int, stride: int) -> Array:
    """Which rows are kept whole."""
    return np.arange(rows)[::-1] % stride == 0


def _thinned(logits: Array, whole: Array) -> Array:
    return logits if whole.all() else logits[whole]


def _errors(reference: Scores, logits: Array, trace: Trace, stride: int) -> Errors:
    """Exact in the rows that are kept whole, and estimated from the traces in the others."""
    if stride == 1:
        return compare(reference.logits, reference.trace, logits, trace)
    rows, errors = np.flatnonzero(_whole(len(trace.tail), stride)), estimate(reference.trace, trace)
    expected, found = (each.model_copy(update=NOT_BY_ROW).rows(rows.tolist()) for each in (reference.trace, trace))
    for name, values in compare(reference.logits, expected, logits, found):
        getattr(errors, name)[rows] = values
    return errors


def _part(span: ScoringRequest, rows: range, kept: int) -> ScoringRequest:
    """What the span asks of these of its kept rows."""
    answer, part = kept + span.answer_row, slice(rows.start, rows.stop)
    labels, answer_row = (span.labels, answer - rows.stop) if answer in rows else ((), -1)
    return replace(span, labels=labels, answer_row=answer_row, targets=span.targets[part], listed=span.listed[part])


def write_scores(
    path: Path,
    chunks: Iterable[Array],
    rows: int,
    span: ScoringRequest,
    against: Path | None,
    keep_logits: bool,
    missing_rows: int = 0,
    router_margin: Array | None = None,
) -> None:
    """`chunks` hold all the span's `rows` in turn. The digest and the count of NaNs cover those that are not kept."""
    digest, traces, gathered, seen, nonfinite = hashlib.sha256(), [], [], 0, 0
    whole, following = _whole(rows - span.start, span.stride), []
    with ThreadPoolExecutor(1) as beside:  # the model's cores are idle now
        for chunk in chunks:
            hashing = partial(digest.update, np.ascontiguousarray(chunk, "<f4").data)
            finish_hashing = beside.submit(hashing).result if chunk.size > WORTH_A_THREAD else hashing
            before, kept = np.split(chunk, [max(span.start - seen, 0)])
            seen += len(chunk)
            nonfinite += int(np.count_nonzero(~np.isfinite(before)))
            if len(kept):
                places = range(seen - span.start - len(kept), seen - span.start)
                traces.append(summarize(kept, _part(span, places, len(whole))))
                if rows == len(span.ids) and not (span.targets or span.batch):
                    following.append(_next_logits(kept, span.ids[span.start + places.start + 1 :]))
                gathered.append(_thinned(kept, whole[places]))
            finish_hashing()
    trace, logits = Trace.join(traces), gathered[0] if len(gathered) == 1 else np.concatenate(gathered)
    trace.nonfinite[0] += nonfinite
    arrays = dict(trace) | ({"logits": logits} if keep_logits else {})
    if following:
        arrays["next_logits"] = np.concatenate(following)
    if router_margin is not None:
        arrays["router_margin"] = np.asarray(router_margin, np.float32)
    if against is not None:
        arrays |= dict(_errors(Scores(against), logits, trace, span.stride))
    notes = {"digest": digest.hexdigest(), "missing_rows": missing_rows, "stride": span.stride}
    save_file(arrays, path, {name: str(value) for name, value in notes.items()})


def _next_logits(logits: Array, ids: tuple[int, ...]) -> Array:
    """A classifier has no logit for a token."""
    tokens = np.array([*ids, logits.shape[1]][: len(logits)])
    return np.where(tokens < logits.shape[1], logits[range(len(logits)), tokens % logits.shape[1]], np.nan)


def digest_of(logits: Array) -> str:
    """As `write_scores` takes it."""
    return hashlib.sha256(np.ascontiguousarray(logits, "<f4").data).hexdigest()


def write_compact(scores: Scores, hidden: Array, path: Path) -> None:
    save_file(dict(scores.trace) | {"hidden": hidden}, path, scores.notes)


def expand(compact: Scores, head: Callable[[Array], Array], path: Path) -> bool:
    """Write the scores that it was made from, if the head gives their very logits again."""
    logits, trace = head(compact._read("hidden")["hidden"]), compact.trace
    if digest_of(logits) != compact.digest:
        return False
    kept = logits[-len(trace.tail) :]
    save_file(dict(trace) | {"logits": _thinned(kept, _whole(len(kept), compact.stride))}, path, compact.notes)
    return True
