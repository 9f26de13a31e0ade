"""Look for a fault under the limit, and for the cause of a difference. What is found becomes evidence.

These steps come after a first verdict, and read it to choose their cases. None of them can lose that verdict.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity_lib.checks.causes import failure_of
from parity_lib.checks.failures import Failure
from parity_lib.checks.judge import judge
from parity_lib.checks.location import only_layer
from parity_lib.checks.result import Result
from parity_lib.checks.rung import RungAnalysis
from parity_lib.collect import cache
from parity_lib.collect.lineups import Inquiry, by_strength, detection, for_detection
from parity_lib.collect.location import locate
from parity_lib.collect.passes import batches, greedy
from parity_lib.collect.prepare import checkpoint_of, drafting_of
from parity_lib.collect.reference import Reference
from parity_lib.collect.signatures import CALL_TOKENS, Passage, alone, open_bench, passages_of
from parity_lib.engines.base import Load, Weights
from parity_lib.engines.host import open_session
from parity_lib.engines.loaded import SUSPICIOUS, changed_tensors, read_settings
from parity_lib.engines.session import Session
from parity_lib.engines.spec import OPTIONS, parse_engine
from parity_lib.engines.suspects import read_outputs
from parity_lib.engines.taps import watch
from parity_lib.engines.tensors import compare_tensors
from parity_lib.errors import ParityError
from parity_lib.evidence.diagnosis import Diagnosis, Value
from parity_lib.evidence.records import SCORING, Block, Evidence, Rung
from parity_lib.evidence.trace import Span
from parity_lib.privacy import foreign, publishable
from parity_lib.settings import Settings
from parity_lib.steps import step

ALLOWANCE, LEAST_ALLOWANCE = 4, 10_000
"""The search scores at most this many times the tokens that the candidate ran, or this many if that is more."""
ELSEWHERE = ("recording", "server", "runtime")
DETECT = "Signatures were not checked"


@contextmanager
def _or_note(diagnosis: Diagnosis, failed: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    except Exception as error:
        why = str(error) if isinstance(error, ParityError) else f"{type(error).__name__}: {foreign(error)}"
        diagnosis.notes.append(f"{failed}: {publishable(why).rstrip('.')}.")
    finally:
        diagnosis.seconds += time.perf_counter() - start


class _Sides:
    """Loads either side again, as it was in one rung."""

    def __init__(self, evidence: Evidence, rung: Rung, settings: Settings, shared: Reference | None) -> None:
        self.evidence, self.rung, self.settings, self.shared = evidence, rung, settings, shared
        self.engine = parse_engine(settings.candidate)
        self.exported: Weights | None = None
        self.like_stock = False

    @cached_property
    def scratch(self) -> cache.Scratch:
        return cache.Scratch()

    @cached_property
    def reference(self) -> Reference:
        if parse_engine(self.settings.reference).kind in ELSEWHERE:
            raise ParityError("the reference is a recording, which cannot be run again")
        return self.shared or Reference(self.settings, self.evidence.inputs)

    @contextmanager
    def candidate(self) -> Iterator[Session]:
        settings = self.settings
        request = Load(self.engine, checkpoint_of(settings, "candidate"), self.rung.asked, settings.device)
        with open_session(self.engine, "candidate", settings.timeout) as session:
            session.load(replace(request, drafting=drafting_of(settings)), self.evidence.inputs)
            if self.rung.weights == "candidate" and self.exported is None:
                folder = self.scratch.path / "weights"
                self.exported = Weights(folder, fingerprint=session.export_weights(folder) or "")
            yield session

    @property
    def weights(self) -> Weights | None:
        """Those that the reference held."""
        side = self.evidence.candidate
        if self.rung.weights == "unknown":
            raise ParityError("the loss of its weights cannot be told apart from a fault")
        if self.rung.weights == "rounded":
            return Weights(rounded_to=side.stored_as, except_for=tuple(side.kept_in_float32))
        if self.rung.weights == "candidate" and self.exported is None:
            with self.candidate():
                pass
        return self.exported

    def require_stock(self, analysis: RungAnalysis, block: Block, item: int) -> None:
        """Suspects and floors are those of the stock code, and say nothing of a reference that departs from it."""
        if self.reference.engine == self.reference.plain or self.like_stock:
            return
        table = analysis.positions[block.mode]
        rows = (table["item"] == item).to_numpy()
        span, expected = alone(block.items[item].span(self.evidence.inputs, block.mode)), block.reference.sketch[rows]
        with open_bench(self.reference, self.weights) as bench:
            (found,) = bench.session.apply(read_outputs, [], [(span, None)], {}, None)
        allowed = (analysis.limit if analysis.precision == "float32" else 1) ** 2 * table["logits_floor"][rows].mean()
        if not np.nanmean(np.square(found - expected[:, : found.shape[1]])) <= allowed:
            raise ParityError("that needs a reference which gives the answers of the model's stock code")
        self.like_stock = True

    def with_stock(self, passages: list[Passage]) -> list[Passage]:
        """The evidence keeps the stock path's numbers for a forward pass with logits, and for no other."""
        if all(each.stock is not None for each in passages):
            return passages
        request = replace(self.reference.request(self.rung.precision, self.weights), engine=self.reference.plain)
        with self.reference.open(request) as (session, _):
            found = session.apply(read_outputs, [], [(each.span, each.ids) for each in passages], {}, None)
        return [replace(each, stock=stock) for each, stock in zip(passages, found, strict=True)]

    def close(self) -> None:
        if "scratch" in vars(self):
            self.scratch.remove()
        if "reference" in vars(self) and self.shared is None:
            self.reference.scratch.remove()
        cache.trim()


@step
def diagnose(result: Result, settings: Settings) -> Result:
    """With its causes if it is `different`, and with the check of signatures if 16 bits could hide a fault."""
    evidence = result.evidence
    if not (evidence.rungs or evidence.mismatches or evidence.conversion):
        return result
    of_a_cache = settings.caching and evidence.server is None
    if evidence.diagnosis is not None or of_a_cache or settings.evidence is not None:
        return result
    outer = Diagnosis()
    with _or_note(outer, "The diagnosis failed"):
        if could_hide_a_fault(result):
            off = Diagnosis(notes=[f"{DETECT}: the diagnosis is turned off."])
            result = _with(result, detect(evidence, settings) if settings.diagnoses else off)
        if result.verdict == "different" and settings.diagnoses:
            failure = failure_of(result.evidence, result.rungs, result.checks)
            # A fault of speculation is none of the model's, and has checks of its own.
            if not (failure and settings.speculates and failure.block.mode not in (*SCORING, "plain")):
                result = _with(result, investigate(result.evidence, failure, settings))
    if outer.notes:
        kept = result.evidence.diagnosis or outer
        result = _with(result, kept.model_copy(update={"notes": list(dict.fromkeys(kept.notes + outer.notes))}))
    return result


def _with(result: Result, diagnosis: Diagnosis) -> Result:
    return judge(result.evidence.model_copy(update={"diagnosis": diagnosis}))


def could_hide_a_fault(result: Result) -> bool:
    """A float32 run vouches for a 16-bit one only where parity itself loaded the same code for both."""
    built_in = result.evidence.candidate.engine.partition("+")[0] in OPTIONS
    rungs = [each for each in result.rungs if built_in and not each.rung.other_code] or result.rungs[:1]
    coarse = all(each.precision != "float32" and not each.lossy for each in rungs)
    exact = result.evidence.parameters["require"] == "identical"
    return bool(result.rungs) and coarse and not exact and result.verdict in ("equivalent", "inconclusive")


def detect(evidence: Evidence, settings: Settings, reference: Reference | None = None) -> Diagnosis:
    """Set the first rung's error beside the signature of each suspect that is small enough to hide in it."""
    diagnosis, rung = Diagnosis(), evidence.rungs[0]
    sides = _Sides(evidence, rung, settings, reference)
    with _or_note(diagnosis, DETECT):
        analysis, block = RungAnalysis(evidence, rung), rung.blocks[0]
        passages = passages_of(block, analysis.positions[block.mode], evidence.inputs)
        if not passages:
            raise ParityError("the candidate shows neither logits nor log-probabilities")
        sides.require_stock(analysis, block, min(passages))
        chosen = sides.with_stock(for_detection(passages.values()))
        with open_bench(sides.reference, sides.weights) as bench:
            lineup = detection(bench, chosen, analysis)
        diagnosis.notes += bench.notes
        if not lineup.trials or lineup.stretches.max() + 1 < evidence.thresholds.fewest_cases:
            raise ParityError("the cases are too few" if lineup.trials else "no suspect applies to this model")
        diagnosis.detection = lineup
    sides.close()
    return diagnosis


def investigate(evidence: Evidence, failure: Failure | None, settings: Settings) -> Diagnosis:
    """From cheap to costly: the files' tensors, the loaded settings and tensors, each layer alone, and the suspects."""
    diagnosis = (evidence.diagnosis or Diagnosis()).model_copy(update={"searched": True}, deep=True)
    with _or_note(diagnosis, "The checkpoints' tensors were not compared"):
        _compare_files(evidence, settings, diagnosis)
    if failure is None:  # some runtimes store their norms 1 higher, which only wrong outputs make a fault
        diagnosis.tensors = [each for each in diagnosis.tensors if each.fate != "shifted"]
        return diagnosis
    sides = _Sides(evidence, failure.analysis.rung, settings, None)
    inspection = _Inspection(sides, failure, diagnosis)
    if sides.engine.kind not in ELSEWHERE:
        with _or_note(diagnosis, "The difference was not traced to a layer"):
            inspection.candidate()
            inspection.layers()
    with _or_note(diagnosis, "The suspects were not tried"):
        inspection.suspects()
    sides.close()
    return diagnosis


def _compare_files(evidence: Evidence, settings: Settings, diagnosis: Diagnosis) -> None:
    fates = evidence.conversion.tensors if evidence.conversion else None
    if fates is None and settings.candidate_model and parse_engine(settings.reference).kind not in ELSEWHERE:
        fates = compare_tensors(checkpoint_of(settings, "reference"), checkpoint_of(settings, "candidate").folder)
    diagnosis.tensors = [each for each in fates or [] if each.fate in SUSPICIOUS and each.role in ("text", "mtp")]


class _Inspection:
    def __init__(self, sides: _Sides, failure: Failure, diagnosis: Diagnosis) -> None:
        self.sides, self.failure, self.diagnosis = sides, failure, diagnosis
        self.evidence, self.block = sides.evidence, failure.block
        self.index = by_strength(failure)[0][0]
        self.item = self.block.items[self.index]
        self.settings: dict[str, Value] = {}
        self.watched: Span | None = None
        self.has_tensors = False

    def candidate(self) -> None:
        """All that needs the candidate is done in one visit, so that one model is in memory at a time."""
        inputs, folder = self.evidence.inputs, self.sides.scratch.path
        span, checkpoint = self.item.span(inputs, self.block.mode), self.sides.reference.checkpoint
        (tensors := folder / "tensors").mkdir()
        with self.sides.candidate() as session:
            self.settings = session.apply(read_settings)
            if self.sides.rung.weights != "unknown":
                live = session.apply(changed_tensors, checkpoint, tensors)
                # Where the reference holds the candidate's weights, they cannot be what sets the two apart.
                live = live if self.sides.rung.weights != "candidate" else []
                self.diagnosis.tensors = list({each.name: each for each in (*live, *self.diagnosis.tensors)}.values())
                self.has_tensors = bool(live)
            length = session.apply(watch, span, self._decoding(), inputs.width, folder / "taps.safetensors")
        if length > span.start:
            self.watched = Span(span.ids[:length]) if length < len(span.ids) else replace(alone(span), start=0)

    def _decoding(self) -> tuple[list[list[int]], object] | None:
        if self.block.mode in SCORING:
            return None
        inputs, given, case = self.evidence.inputs, self.evidence.parameters, self.item.case
        batch = next((batch for batch in batches(inputs, self.block.mode) if case in batch), [case])
        sampling = greedy(inputs, inputs.cases[case].max_tokens or given["max_tokens"], given["seed"])
        return [inputs.cases[each].ids for each in batch], sampling

    def layers(self) -> None:
        sides, precision = self.sides, self.failure.analysis.precision
        if self.watched is None:
            raise ParityError("the candidate does not run it through torch or MLX modules that can be watched")
        sides.require_stock(self.failure.analysis, self.block, self.index)
        case, mixture = self.evidence.inputs.cases[self.item.case].id, len(self.block.reference.router_margin) > 0
        taps = sides.scratch.path / "taps.safetensors"
        self.diagnosis.location = locate(sides.reference, sides.weights, self.watched, taps, precision, case, mixture)
        if self.diagnosis.location is None:
            raise ParityError("its layers are not laid out as the reference's")

    def suspects(self) -> None:
        sides, evidence, diagnosis = self.sides, self.evidence, self.diagnosis
        sides.require_stock(self.failure.analysis, self.block, self.index)
        passages = passages_of(self.block, self.failure.analysis.positions[self.block.mode], evidence.inputs)
        with open_bench(sides.reference, sides.weights, sides.scratch.path / "tensors") as bench:
            ours = bench.session.apply(read_settings)
            differing = (name for name in ours if self.settings.get(name, ours[name]) != ours[name])
            diagnosis.settings = {name: (ours[name], self.settings[name]) for name in sorted(differing)}
            if not passages:
                raise ParityError("the candidate shows no finite logits or log-probabilities there")
            items = (item for rung in evidence.rungs for block in rung.blocks for item in block.items)
            ran = sum(len(item.span(evidence.inputs).ids) + CALL_TOKENS for item in items)
            layer = only_layer(diagnosis.location, evidence.thresholds)
            inquiry = Inquiry(bench, self.failure, passages, diagnosis, max(ALLOWANCE * ran, LEAST_ALLOWANCE))
            lineups = inquiry.run(layer, self.has_tensors)
        # Only now is it known that the suspects left the reference as it was.
        diagnosis.screening, diagnosis.confirmation = lineups
        diagnosis.notes += [note for note in bench.notes if note not in diagnosis.notes]
