"""One run of the candidate beside the live reference."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from parity_lib.common.precision import coarser
from parity_lib.core.checks.identity import same_bits
from parity_lib.core.evidence.floor import with_trial
from parity_lib.core.evidence.records import (
    Comparison,
    OfAPass,
    PassComparison,
    PassOutput,
    Provenance,
    Recording,
    Run,
    WeightsSource,
)
from parity_lib.core.evidence.scores import Scores
from parity_lib.core.evidence.trace import Errors, Trace, estimate
from parity_lib.core.passes import FORWARD, STOCK_PATH
from parity_lib.core.plugins import engine_named
from parity_lib.core.settings import Settings
from parity_lib.runtime.cache import ScratchFiles
from parity_lib.runtime.floors import floors
from parity_lib.runtime.outputs import greedy, scored_items, scores_path
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.runner import WeightMismatch, Weights


class Measurement:
    """A technique may add to `comparison`, and read the whole logits of `exact`."""

    def __init__(self, run: Run, recording: Recording, reference: Reference, notes: list[str]) -> None:
        self.run, self.recording, self.reference, self.notes = run, recording, reference, notes
        self.settings, self.inputs = reference.settings, recording.inputs
        self.scratch_files: ScratchFiles | None = recording._scratch
        self.altered: str | None = None
        self.whose, weights = self._weights()
        if run.rounds_activations and self.whose != "unknown":
            weights = replace(weights or reference.own_weights, rounds_activations=True)
        self.weights = weights
        """Those that the reference holds, if not its own."""
        self.kept: dict[str, Any] = {}
        """What a technique keeps from one of its hooks to the next."""

    def score(self) -> None:
        run, reference, weights = self.run, self.reference, self.weights
        reference.may_have_the_bits = partial(
            _may_have_the_bits, self.recording.runs[0], self.recording.side, self.settings
        )
        spans = [output.spans(self.inputs) for output in run.passes]
        together = [span for each in spans for span in each]
        exact = reference.exact(together, weights)
        added = all(output.spec.added for output in run.passes)
        paths, self.trial = floors(reference, together, weights, run.precision, added)
        edges = pairwise([0, *accumulate(map(len, spans))])
        parts = {output.pass_id: slice(*edge) for output, edge in zip(run.passes, edges, strict=True)}
        self.exact = {pass_id: exact[part] for pass_id, part in parts.items()}
        """The reference's scores of each item of each pass."""
        self.floors = {pass_id: [path[part] for path in paths] for pass_id, part in parts.items()}
        """The same from each path that gives the floor."""
        passes = [self._compare(output) for output in run.passes]
        whole = self.scratch_files is not None
        self.comparison = run.comparison(passes, weights=self.whose, altered=self.altered, exact=whole)
        self.comparison._weights = weights

    def _compare(self, output: PassOutput) -> PassComparison:
        exact, paths = self.exact[output.pass_id], self.floors[output.pass_id]
        stock = exact if self.run.precision == "float32" else paths[0]
        floor = Errors.largest([Errors.join([scores.errors for scores in path]) for path in paths])
        pass_ = PassComparison(
            **{name: getattr(output, name) for name in OfAPass.model_fields},
            **output.slots,
            reference=Trace.join([scores.trace for scores in exact]),
            floor=with_trial(floor, self.trial),
            stock_finite=all(scores.trace.usable.all() for scores in stock),
            candidate=output.trace,
            error=self._errors(output, exact),
        )
        if output.spec.kind == "prefill" and output.trace is not None:
            pass_.stock = Trace.join([scores.trace for scores in stock])
            pass_.stock_items = scored_items(output.items, stock)
            if self.whose == "candidate" and not output.spec.added:
                original = self.reference.exact(output.spans(self.inputs), None)
                pass_.original = Trace.join([scores.trace for scores in original])
                pass_.original_option_logits = pass_.original.option_logits
                loss = self._errors(output, original)
                pass_.loss = None if loss is None else loss.kl
        return pass_

    def _weights(self) -> tuple[WeightsSource, Weights | None]:
        """Whose weights the reference must hold, so that what remains is the candidate's logic."""
        run, side, checkpoint = self.run, self.recording.side, self.reference.checkpoint
        same_files = side.fingerprints.get("weights") == self.reference.identity[0]
        theirs = self.scratch_files.weights.get(run.asked) if self.scratch_files else None
        same_files |= side.fingerprints.get("served") == self.reference.own_weights.fingerprint
        if checkpoint.foreign and same_files and self.settings.budget is None:
            return "original", None
        if (run.quantized or self.settings.budget is not None) and self.settings.require != "identical":
            weight_mismatch = (
                self.reference.weight_mismatch(theirs) if theirs else WeightMismatch("it does not show them")
            )
            if weight_mismatch is None:
                return "candidate", theirs
            if self.settings.budget is not None:
                self.notes.append(f"The reference could not load the candidate's weights: {weight_mismatch.reason}.")
                self.altered = weight_mismatch.altered
                return "unknown", None
        # A checkpoint that was converted to 16 bits has lost digits that running it in float32 cannot bring back.
        stored, asked = side.stored_as or "float32", self.recording.runs[0].asked
        narrowed = stored not in ("float32", checkpoint.storage()[0]) and not coarser(stored, asked)
        if run.precision == "float32" and narrowed and not checkpoint.foreign:
            return "rounded", Weights(rounded_to=stored, except_for=tuple(side.kept_in_float32))
        return "original", None

    def _errors(self, output: PassOutput, exact: list[Scores]) -> Errors | None:
        if output.trace is None:
            return None
        if self.scratch_files is None:
            return estimate(Trace.join([scores.trace for scores in exact]), output.trace)
        paths = [
            scores_path(self.scratch_files.folder(self.run.asked), output.pass_id, item.key) for item in output.items
        ]
        return Errors.join([Scores(path).against(scores) for path, scores in zip(paths, exact, strict=True)])

    def decode_stock(self, earlier: Comparison | None = None) -> None:
        """Only where `identical` is still possible is the stock path's own decoding worth its time.

        For the added passes, that follows from the `earlier` ones.
        """
        comparison, forward = self.comparison, self.comparison.find(FORWARD.id)
        if earlier is None:
            possible = forward.items == forward.stock_items if forward else self.settings.require == "identical"
            own = comparison.compared
        else:
            of_stock = all(each.spec.bitwise_against == STOCK_PATH and not each.own_plain for each in earlier.compared)
            possible = of_stock and all(same_bits(each, self.inputs.stop_ids) for each in earlier.compared)
            own = [each for each in comparison.passes if each.spec.role == "compared"]
        waiting = [
            pass_
            for pass_ in own
            if pass_.spec.kind == "greedy" and pass_.spec.bitwise_against == STOCK_PATH and not pass_.own_plain
        ]
        if not (possible and waiting and self.whose == "original"):
            return
        # A loop that drafts, also in a batch, answers to plain decoding of one row.
        alone = any(item.drafted for pass_ in comparison.passes for item in pass_.items)
        asked = [
            (
                each.spec.model_copy(update={"batch": 1}) if alone else each.spec,
                [item.asked.model_copy(update={"row": item.row}) for item in each.items],
            )
            for each in waiting
        ]
        given = Settings.model_construct(**self.recording.parameters)
        decoded = self.reference.decode(asked, greedy(self.inputs, given.max_tokens, given.seed), self.run.precision)
        for pass_, items in zip(waiting, decoded, strict=True):
            pass_.stock_items = items


def _may_have_the_bits(run: Run, side: Provenance, settings: Settings, canary: str | None) -> bool:
    """A function that differs from the stock path may still share its rounding, which the diagnosis makes use of."""
    if settings.require == "identical":
        return True
    if not any(item.digest for output in run.passes for item in output.items):
        return any(output.listed is None for output in run.passes)
    return engine_named(side.engine) is None or run._canary in (None, canary)
