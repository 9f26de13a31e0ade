"""Have a loaded model score spans, check the shape of its logits, and write them to disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.scores import Scores, expand, write_compact, write_scores
from parity_lib.core.evidence.trace import Question, ScoringRequest
from parity_lib.runtime.logits import MissingRowsError, kept_logits
from parity_lib.runtime.runner import ANY_ORDER, Runner

Job = Callable[[Runner], Any]
Decided = dict[tuple[Question, ...], list[tuple[Array, Array]]]
"""A decision model's answers to each batch so far."""

CHUNK = 2**25
"""The logits that an engine is asked for at a time, where they are many."""
WORTH_IT = 4
"""Hidden states stand in for logits that are this many times as many."""
ROUTER_REACH = 32


class Scoring(NamedTuple):
    span: ScoringRequest
    path: Path
    against: Path | None = None
    """The reference's scores, to keep the errors from."""
    compact: Path | None = None
    """For the same scores with hidden states in place of logits. They are read if they are there, or else written."""
    any_order: bool = False


def _in_any_order(job: Callable[[], None]) -> None:
    token = ANY_ORDER.set(True)
    try:
        job()
    finally:
        ANY_ORDER.reset(token)


@dataclass(frozen=True)
class Scorer:
    runner: Runner
    inputs: Inputs
    decided: Decided

    def rows(self, ids: Sequence[int]) -> int:
        return 1 if self.inputs.task in ("classifier", "decision") else len(ids)

    def logits(self, ids: Sequence[int], segments: Sequence[int] = ()) -> Array:
        return self._with_classes(self.runner.forward(ids, segments))

    def _with_classes(self, output: Any) -> Array:
        logits = self.checked(output)
        return np.pad(logits, ((0, 0), (0, 1))) if len(self.inputs.classes) > self.inputs.vocab_size else logits

    def _decision(self, span: ScoringRequest) -> Array:
        """A batch runs once, however many of its rows are asked for."""
        assert self.runner.decide is not None
        if span.batch not in self.decided:
            self.decided[span.batch] = self.runner.decide(span.batch)
        logits = self.decided[span.batch][span.row][span.action]
        expected, what = (self.inputs.actions, "actions") if span.action else (len(span.labels), "options")
        if len(logits) != expected:
            raise ParityError(f"it gave {len(logits)} logits for a question with {expected} {what}")
        return logits[None]

    def checked(self, output: Any) -> Array:
        logits = np.atleast_2d(to_float32(getattr(output, "logits", output)))
        logits = logits[0] if logits.ndim == 3 and len(logits) == 1 else logits
        if logits.ndim != 2:
            raise ParityError(f"the logits have the shape {list(logits.shape)}; expected [len(ids), vocab]")
        if logits.shape[1] != self.inputs.vocab_size:
            raise ParityError(
                f"the vocabularies do not match: a row has {logits.shape[1]:,} logits, and the reference's has "
                f"{self.inputs.vocab_size:,}; compare models that share a tokenizer, and slice off any padding"
            )
        return logits

    def score(self, scorings: Sequence[Scoring], keep_logits: bool, beside: Sequence[Job] = ()) -> list[Any]:
        """Returns what the jobs `beside` return. In a streamed model they walk through the layers with the cases."""
        found: dict[int, Any] = {}

        def keep(index: int) -> None:
            found[index] = beside[index](self.runner)

        jobs = [partial(self._score, each, keep_logits) for each in scorings]
        jobs = [
            partial(_in_any_order, job) if each.any_order else job for job, each in zip(jobs, scorings, strict=True)
        ]
        jobs += [partial(_in_any_order, partial(keep, index)) for index in range(len(beside))]
        self._together(jobs)
        return [found[index] for index in range(len(beside))]

    def _together(self, jobs: Sequence[Callable[[], None]]) -> None:
        with self.runner.around():
            if self.runner.together:
                self.runner.together(jobs)
            else:
                for job in jobs:
                    job()

    def _score(self, scoring: Scoring, keep_logits: bool) -> None:
        chunks: Iterator[Array]
        (span, path, against, compact, _), runner = scoring, self.runner
        if compact and compact.exists():
            if runner.head and expand(Scores(compact), self._through_the_head, path):
                return
            compact.unlink()
        rows = self.rows(span.ids)
        switches = bool(span.targets) and span.start < (self.inputs.rope_switch or 0) < len(span.ids)
        skips_prompt = bool(span.targets) and span.start > 0 and runner.some_rows is not None
        wanted = span.rows or (range(span.start, rows) if switches or skips_prompt else ())
        reach = ROUTER_REACH if span.rows or switches else len(span.ids)
        if wanted:
            try:
                asked = replace(span, rows=tuple(wanted))
                logits, missing = self.checked(kept_logits(runner, asked, self.inputs.rope_switch)), 0
            except MissingRowsError as error:
                logits, missing = np.full((len(wanted), self.inputs.vocab_size), np.nan, np.float32), error.args[0]
            chunks, rows, span = iter([logits]), len(wanted), replace(span, start=0)
        elif self.inputs.stride > 1 and runner.chunks and not span.segments:
            chunks, missing = map(self.checked, runner.chunks(list(span.ids), CHUNK // self.inputs.vocab_size + 1)), 0
        else:
            logits = self._decision(span) if span.batch else self.logits(span.ids, span.segments)
            missing = rows - len(logits)
            chunks = iter([np.full((rows, logits.shape[1]), np.nan, np.float32) if missing else logits])
        chunks = chain([next(chunks)], chunks)  # the routers have run once there is a first chunk
        margins = runner.router_margins() if runner.router_margins else None
        if margins is not None and wanted:  # a kept row answers for the few before it that are not kept
            begins = np.maximum([0, *np.add(wanted[:-1], 1)], np.subtract(wanted, reach))
            margins = np.array([margins[begin : row + 1].min() for begin, row in zip(begins, wanted, strict=True)])
        elif margins is not None:  # the first kept row answers for the rows before it
            first = len(margins) - rows + span.start
            margins = np.append(margins[: first + 1].min(), margins[first + 1 :])
        write_scores(path, chunks, rows, span, against, keep_logits, missing, margins)
        hidden = runner.hidden_states() if compact and runner.hidden_states and self.inputs.stride == 1 else None
        if compact and hidden is not None and WORTH_IT * hidden.size < (rows - span.start) * self.inputs.vocab_size:
            write_compact(Scores(path), hidden, compact)

    def score_padded(self, scorings: Sequence[Scoring], pad: int) -> None:
        """All in one batch."""
        assert self.runner.padded is not None
        spans = [each.span for each in scorings]
        padded, found = self.runner.padded, []
        ids, segments = [list(each.ids) for each in spans], [list(each.segments) for each in spans]
        self._together([lambda: found.append(padded(ids, segments, pad))])
        outputs = found[0]
        for (span, path, *_), own in zip(scorings, outputs, strict=True):
            logits = self._with_classes(own if self.inputs.task == "classifier" else own[: len(span.ids)])
            write_scores(path, [logits], len(logits), span, None, keep_logits=True)

    def _through_the_head(self, hidden: Array) -> Array:
        assert self.runner.head is not None
        return self.checked(self.runner.head(hidden))
