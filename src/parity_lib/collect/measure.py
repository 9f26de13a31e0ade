"""Set the candidate's recording beside the reference and the rounding floor."""

from typing import Any

import numpy as np

from parity_lib.collect import cache
from parity_lib.collect.draws import drafter_logits, take_draws
from parity_lib.collect.listed import cut_to_listed, plant_faults
from parity_lib.collect.passes import greedy, scored_items, scores_path
from parity_lib.collect.prepare import departures_of, recording_of
from parity_lib.collect.provenance import spell
from parity_lib.collect.record import Leftovers
from parity_lib.collect.recorded import rung_from_recordings
from parity_lib.collect.reference import Reference
from parity_lib.collect.states import pair_with_recomputed, with_floor
from parity_lib.engines.base import Misfit, Weights
from parity_lib.errors import ParityError
from parity_lib.evidence.floor import float32_floor
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.receipt_files import load_receipts
from parity_lib.evidence.records import SCORING, Block, Evidence, Mode, Recording, Run, Rung, Section, Whose
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.served import spans_of
from parity_lib.evidence.trace import Errors, Trace, estimate
from parity_lib.precision import coarser
from parity_lib.progress import track
from parity_lib.settings import CACHING, Settings
from parity_lib.steps import step


@step
def measure(recording: Recording, inputs: Inputs, settings: Settings, shared: Reference | None = None) -> Evidence:
    """Have the reference score the very tokens that the candidate ran and generated, and measure the floor on them.

    A `shared` reference serves several candidates, and keeps its scores for the next one.
    """
    _require_one_vocabulary(recording.inputs, inputs)
    runs = recording.runs[:1] if settings.require == "identical" else recording.runs
    notes = list(recording.notes)
    parameters = settings.public() | recording.parameters
    parameters["speculative"] |= settings.speculative
    parameters |= {"caching": True, "baseline": settings.public()["baseline"]} if settings.caching else {}
    parameters = {name: value for name, value in parameters.items() if parameters["caching"] or name not in CACHING}
    server = recording.server
    if server and (settings.require == "identical" or recording_of(settings, "reference")):
        raise ParityError("a server's recording needs a live reference, and cannot be required to be identical")
    if recorded := recording_of(settings, "reference"):
        side, words = recorded.side, recorded.words
        parameters |= {"model": side.model, "limit": recorded.parameters["limit"]}
        comparable = [case.ids for case in recording.inputs.cases] == [case.ids for case in inputs.cases]
        rungs = [rung_from_recordings(run, recorded, settings) for run in runs if comparable]
    else:
        reference = shared or Reference(settings, recording.inputs)
        try:
            rungs = [_Measurement(run, recording, reference, notes).rung() for run in runs]
            server = server and server.model_copy(update={"planted": plant_faults(rungs[0], reference)})
        finally:
            if shared is None:
                reference.scratch.remove()
            cache.trim()
        side = reference.side
        words = spell(reference.checkpoint, inputs, [], [block.reference for rung in rungs for block in rung.blocks])
        if reference.checkpoint.mlx_quantized:
            notes.append("The checkpoint exists only quantized, so the reference holds its dequantized weights.")
    if len(rungs) == 2:
        rungs[1].other_code = _other_code(rungs[0], rungs[1], runs[1])
    own = recording.own
    template = own.template if own else recording.inputs.fingerprints["template"]
    stop_ids = recording.inputs.stop_ids if own is None or own.stop_ids is None else own.stop_ids
    return Evidence(
        parameters=parameters,
        reference=side,
        candidate=recording.side,
        inputs=recording.inputs.model_copy(update={"disputed": inputs.disputed}),
        mismatches=_mismatches(recording, inputs),
        same_template=template == inputs.fingerprints["template"],
        departures=departures_of(recording, inputs),
        other_stop_ids=None if set(stop_ids) == set(inputs.stop_ids) else (inputs.stop_ids, stop_ids),
        other_temperatures=_other_temperatures(recording, inputs),
        rungs=rungs,
        server=server,
        baseline=None if settings.baseline is None else load_receipts(settings.baseline),
        words=recording.words | words,
        notes=list(dict.fromkeys(notes)),
    )


def _other_code(narrow: Rung, wide: Rung, rerun: Run) -> str | None:
    """Fused kernels often leave float32 to other code, which says nothing of their logic."""
    if wide.scores_as_stock and not narrow.scores_as_stock:
        return f"it has the stock path's bits, which the {narrow.precision} run has not"
    if rerun.not_run:
        return f"it never called {', '.join(rerun.not_run[:3])}, which the {narrow.precision} run did"
    return None


def _require_one_vocabulary(candidate: Inputs, reference: Inputs) -> None:
    def vocabulary(inputs: Inputs) -> tuple[Any, ...]:
        return inputs.task, inputs.width, inputs.fingerprints["vocabulary"]

    if vocabulary(candidate) != vocabulary(reference):
        raise ParityError(
            "the vocabularies do not match: the recording is of a model with other tokens or outputs than the "
            "reference's; set model to the one that was recorded"
        )


def _mismatches(recording: Recording, inputs: Inputs) -> dict[str, tuple[list[int], list[int]]] | None:
    theirs = {case.id: case.ids for case in recording.inputs.cases} | (recording.own.differing if recording.own else {})
    found = {case.id: (case.ids, theirs[case.id]) for case in inputs.cases if case.ids != theirs[case.id]}
    return found if found or recording.own else None


def _other_temperatures(recording: Recording, inputs: Inputs) -> dict[str, tuple[float, float]]:
    theirs = recording.own.temperatures if recording.own else {}
    pairs = {case.id: (case.decision.temperature, theirs[case.id]) for case in inputs.cases if case.decision}
    return {case: pair for case, pair in pairs.items() if pair[0] != pair[1]}


class _Measurement:
    """One run of the candidate against the live reference."""

    def __init__(self, run: Run, recording: Recording, reference: Reference, notes: list[str]) -> None:
        self.run, self.recording, self.reference, self.notes = run, recording, reference, notes
        self.settings, self.inputs = reference.settings, recording.inputs
        self.leftovers: Leftovers | None = recording._scratch
        self.altered: str | None = None
        self.spans = [span for section in run.sections for span in spans_of(section, self.inputs)]

    def rung(self) -> Rung:
        run, reference = self.run, self.reference
        whose, weights = self._weights()
        stock = exact = reference.exact(self.spans, weights)
        if run.precision == "float32":
            reorderings = reference.reordered(self.spans, weights, exact)
        else:
            stock = reference.stock(self.spans, weights, run.precision, exact)
            reorderings = []

        blocks, start = [], 0
        for section in run.sections:
            part = slice(start, start := start + len(section.items))
            paths = [Errors.join([scores.errors for scores in path[part]]) for path in reorderings or [stock]]
            block = Block(
                mode=section.mode,
                items=section.items,
                reference=Trace.join([scores.trace for scores in exact[part]]),
                floor=float32_floor(*paths) if reorderings else paths[0],
                stock_finite=all(scores.trace.usable.all() for scores in stock[part]),
                candidate=section.trace,
                listed=section.listed,
                error=self._errors(section, exact[part]),
            )
            if served := self.recording.server:
                cut_to_listed(block, [path[part] for path in reorderings or [stock]], run, served, whose == "unknown")
            elif section.mode in SCORING:
                block.stock = Trace.join([scores.trace for scores in stock[part]])
                block.stock_items = scored_items(self.inputs, stock[part])
                if whose == "candidate":
                    original = reference.exact(self.spans[part], None)
                    block.original_option_logits = Trace.join([scores.trace for scores in original]).option_logits
                    loss = self._errors(section, original)
                    block.loss = None if loss is None else loss.kl
            if section.mode == "sampled":
                self._place_draws(block, section, exact[part], whose)
            blocks.append(block)
        if self.recording.server:
            return run.rung(blocks, weights=whose, exact=False)
        if plain := run.section("plain"):
            for block in blocks:
                if block.mode in ("alone", "batch"):
                    block.stock_items, block.own_plain = plain.items, True
        if run.reuse is not None:
            run = run.model_copy(update={"reuse": with_floor(run.reuse, reference, run.precision)})
            pair_with_recomputed(blocks, run)
        elif whose == "original":
            self._decode_stock(blocks)
        return run.rung(blocks, weights=whose, altered=self.altered, exact=self.leftovers is not None)

    def _place_draws(self, block: Block, section: Section, exact: list[Scores], whose: Whose) -> None:
        block.sampling = section.sampling
        if whose != "unknown":
            folder = self.leftovers.folder(self.run.asked) if self.leftovers else None
            logits = (scores.logits for scores in track(exact, f"sample in {self.run.precision}: placing its tokens"))
            block.draws = take_draws(
                block, logits, drafter_logits(folder, block.items), self.inputs, self.run.precision
            )
        # No other run will draw these tokens, so sketches would have nothing to be compared with.
        unsketched = {"sketch": np.empty((len(block.floor.kl), 0), np.float32)}
        block.reference = block.reference.model_copy(update=unsketched)
        block.candidate = block.candidate and block.candidate.model_copy(update=unsketched)

    def _weights(self) -> tuple[Whose, Weights | None]:
        """Whose weights the reference must hold, so that what remains is the candidate's logic."""
        run, side, checkpoint = self.run, self.recording.side, self.reference.checkpoint
        same_files = side.fingerprints.get("weights") == self.reference.identity[0]
        if checkpoint.mlx_quantized and same_files and self.settings.budget is None:
            return "original", None
        if (run.quantized or self.settings.budget is not None) and self.settings.require != "identical":
            theirs = self.leftovers.weights.get(run.asked) if self.leftovers else None
            misfit = self.reference.misfit(theirs) if theirs else Misfit("it does not show them")
            if misfit is None:
                return "candidate", theirs
            if self.settings.budget is not None:
                self.notes.append(f"The reference could not hold the candidate's weights: {misfit.reason}.")
                self.altered = misfit.altered
                return "unknown", None
        # A checkpoint that was converted to 16 bits has lost digits that running it in float32 cannot bring back.
        stored, asked = side.stored_as or "float32", self.recording.runs[0].asked
        narrowed = stored not in ("float32", checkpoint.storage()[0]) and not coarser(stored, asked)
        if run.precision == "float32" and narrowed and not checkpoint.mlx_quantized:
            return "rounded", Weights(rounded_to=stored, except_for=tuple(side.kept_in_float32))
        return "original", None

    def _errors(self, section: Section, exact: list[Scores]) -> Errors | None:
        if section.trace is None:
            return None
        if self.leftovers is None:
            return estimate(Trace.join([scores.trace for scores in exact]), section.trace)
        paths = [scores_path(self.leftovers.folder(self.run.asked), section.mode, item.key) for item in section.items]
        return Errors.join([Scores(path).against(scores) for path, scores in zip(paths, exact, strict=True)])

    def _decode_stock(self, blocks: list[Block]) -> None:
        """Only where `identical` is still possible is the stock path's own decoding worth its time."""
        forward = [block for block in blocks if block.mode == "forward"]
        possible = forward[0].items == forward[0].stock_items if forward else self.settings.require == "identical"
        waiting = [
            block for block in self.run.rung(blocks).compared if block.mode not in SCORING and not block.own_plain
        ]
        if possible and waiting:
            # Speculation, also in a batch, answers to plain decoding of one row.
            drafts = any(item.drafted for block in blocks for item in block.items)
            modes: list[Mode] = ["alone" if drafts else block.mode for block in waiting]
            given = self.recording.parameters
            sampling = greedy(self.inputs, given["max_tokens"], given["seed"])
            decoded = self.reference.decode(list(dict.fromkeys(modes)), sampling, self.run.precision)
            for block, mode in zip(waiting, modes, strict=True):
                block.stock_items = decoded.get(mode)
