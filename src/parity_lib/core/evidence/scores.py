"""One path's result on one span, as a file: its trace, and its logits or its errors."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from parity_lib.common.arrays import Array
from parity_lib.common.fingerprints import fingerprint_array
from parity_lib.core.evidence.trace import Errors, ScoringRequest, Trace, compare, summarize


class Scores:
    """Everything but the logits is read once and kept; the logits are read when asked for, and not kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "np") as file:
            notes = file.metadata()
        self.digest: str = notes["digest"]
        self.missing_rows = int(notes["missing_rows"])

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
        return self._read("logits")["logits"]

    def against(self, reference: "Scores") -> Errors:
        return compare(reference.logits, reference.trace, self.logits, self.trace)


def write_scores(
    path: Path,
    logits: Array,
    span: ScoringRequest,
    against: Path | None,
    keep_logits: bool,
    missing_rows: int = 0,
    router_margin: Array | None = None,
) -> None:
    """`logits` has every row of the span. The digest and the count of NaNs cover the rows that are not kept, too."""
    kept = logits[span.start :]
    with ThreadPoolExecutor(1) as beside:  # the model's cores are idle now
        hashed = beside.submit(fingerprint_array, logits)
        trace = summarize(kept, span, router_margin)
        trace.nonfinite[0] += np.count_nonzero(~np.isfinite(logits[: span.start]))
        arrays = dict(trace) | ({"logits": kept} if keep_logits else {})
        if against is not None:
            reference = Scores(against)
            arrays |= dict(compare(reference.logits, reference.trace, kept, trace))
    save_file(arrays, path, {"digest": hashed.result()["sha256"], "missing_rows": str(missing_rows)})
