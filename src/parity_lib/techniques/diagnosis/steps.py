"""Look for a fault under the limit, and for the cause of a difference. What is found becomes evidence.

These steps come after a first verdict, and read it to choose their cases. None of them can lose that verdict.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign, publishable
from parity_lib.common.steps import step
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.judge import analyse, judge
from parity_lib.core.checks.result import Result
from parity_lib.core.evidence.records import Comparison, Evidence, PassComparison
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.generation import Sampling
from parity_lib.core.plugins import engine_named, parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime import cache
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.outputs import batches, greedy
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.runner import Weights
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.technique import candidate_load
from parity_lib.runtime.weights.compare import compare_tensors
from parity_lib.runtime.weights.diffs import Value
from parity_lib.runtime.weights.loaded import SUSPICIOUS, changed_tensors, read_settings
from parity_lib.runtime.worker import Worker
from parity_lib.techniques.checkpoint.evidence import CONVERSION
from parity_lib.techniques.diagnosis.activations import watch
from parity_lib.techniques.diagnosis.causes import failure_of
from parity_lib.techniques.diagnosis.evidence import DIAGNOSIS, Diagnosis
from parity_lib.techniques.diagnosis.failures import Failure
from parity_lib.techniques.diagnosis.lineups import Inquiry, by_strength, detection, for_detection
from parity_lib.techniques.diagnosis.location import locate
from parity_lib.techniques.diagnosis.parameters import DiagnosisParameters, DiagnosisThresholds
from parity_lib.techniques.diagnosis.probes import CALL_TOKENS, Passage, alone, open_suspects, passages_of
from parity_lib.techniques.diagnosis.stages import only_layer
from parity_lib.techniques.diagnosis.suspects import read_outputs
from parity_lib.techniques.prefix_cache.parameters import CacheParameters
from parity_lib.techniques.server.evidence import SERVER
from parity_lib.techniques.speculative.evidence import PLAIN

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
    """Loads either side again, as it was in one comparison."""

    def __init__(
        self, evidence: Evidence, comparison: Comparison, settings: Settings, shared: Reference | None
    ) -> None:
        self.evidence, self.comparison, self.settings, self.shared = evidence, comparison, settings, shared
        self.engine = parse_engine(settings.candidate)
        held: Weights | None = comparison._weights
        self.held = None if held is None or held.exported else held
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
    def candidate(self) -> Iterator[Worker]:
        settings = self.settings
        with open_worker(self.engine, "candidate", settings.timeout) as worker:
            worker.load(candidate_load(settings, self.comparison.asked), self.evidence.inputs)
            if self.comparison.weights == "candidate" and self.held is None:
                folder = self.scratch.path / "weights"
                self.held = Weights(folder, fingerprint=worker.export_weights(folder) or "")
            yield worker

    @property
    def weights(self) -> Weights | None:
        """Those that the reference held."""
        side = self.evidence.candidate
        if self.comparison.weights == "unknown":
            raise ParityError("the loss of its weights cannot be told apart from a fault")
        if self.comparison.weights == "rounded":
            return Weights(rounded_to=side.stored_as, except_for=tuple(side.kept_in_float32))
        if self.comparison.weights == "candidate" and self.held is None:
            with self.candidate():
                pass
        return self.held

    def require_stock(self, analysis: Analysis, pass_: PassComparison, item: int) -> None:
        """Suspects and floors are those of the stock code, and say nothing of a reference that departs from it."""
        if self.reference.engine == self.reference.plain or self.like_stock:
            return
        table = analysis.positions[pass_.pass_id]
        rows = (table["item"] == item).to_numpy()
        span, expected = (
            alone(pass_.items[item].span(self.evidence.inputs, pass_.spec.action_head)),
            pass_.reference.sketch[rows],
        )
        with open_suspects(self.reference, self.weights) as suspect_runner:
            (found,) = suspect_runner.worker.apply(read_outputs, [], [(span, None)], {}, None)
        allowed = (analysis.limit if analysis.precision == "float32" else 1) ** 2 * table["logits_floor"][rows].mean()
        if not np.nanmean(np.square(found - expected[:, : found.shape[1]])) <= allowed:
            raise ParityError("that needs a reference which gives the answers of the model's stock code")
        self.like_stock = True

    def with_stock(self, passages: list[Passage]) -> list[Passage]:
        """The evidence keeps the stock path's numbers for a forward pass with logits, and for no other."""
        if all(each.stock is not None for each in passages):
            return passages
        request = replace(self.reference.request(self.comparison.precision, self.weights), engine=self.reference.plain)
        with self.reference.open(request) as (worker, _):
            found = worker.apply(read_outputs, [], [(each.span, each.ids) for each in passages], {}, None)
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
    evidence, given = result.evidence, CacheParameters.of(result.evidence.settings)
    wanted = DiagnosisParameters.of(settings).diagnoses
    if not (evidence.comparisons or evidence.mismatches or CONVERSION.of(evidence)):
        return result
    of_a_cache = given.caching and SERVER.of(evidence) is None
    if DIAGNOSIS.of(evidence) is not None or of_a_cache or settings.evidence is not None:
        return result
    outer = Diagnosis()
    with _or_note(outer, "The diagnosis failed"):
        if could_hide_a_fault(result):
            off = Diagnosis(notes=[f"{DETECT}: the diagnosis is turned off."])
            result = _with(result, detect(evidence, settings) if wanted else off)
        if result.verdict == "different" and wanted:
            failure = failure_of(result.evidence, result.analyses, result.checks)
            # A fault of speculation is none of the model's, and has checks of its own.
            if not (
                failure and given.speculates and failure.pass_.spec.kind != "prefill" and failure.pass_.spec != PLAIN
            ):
                result = _with(result, investigate(result.evidence, failure, settings))
    if outer.notes:
        kept = DIAGNOSIS.of(result.evidence) or outer
        result = _with(result, kept.model_copy(update={"notes": list(dict.fromkeys(kept.notes + outer.notes))}))
    return result


def _with(result: Result, diagnosis: Diagnosis) -> Result:
    return judge(result.evidence.model_copy(update={"diagnosis": diagnosis}))


def could_hide_a_fault(result: Result) -> bool:
    """A float32 run vouches for a 16-bit one only where parity itself loaded the same code for both."""
    built_in = engine_named(result.evidence.candidate.engine) is not None
    comparisons = [each for each in result.analyses if built_in and not each.comparison.other_code] or result.analyses[
        :1
    ]
    coarse = all(each.precision != "float32" and not each.lossy for each in comparisons)
    exact = result.evidence.settings.require == "identical"
    return bool(result.analyses) and coarse and not exact and result.verdict in ("equivalent", "inconclusive")


def detect(evidence: Evidence, settings: Settings, reference: Reference | None = None) -> Diagnosis:
    """Set the first comparison's error beside the signature of each suspect that is small enough to hide in it."""
    diagnosis, comparison = Diagnosis(), evidence.comparisons[0]
    sides = _Sides(evidence, comparison, settings, reference)
    with _or_note(diagnosis, DETECT):
        analysis, pass_ = analyse(evidence, comparison), comparison.passes[0]
        passages = passages_of(pass_, analysis.positions[pass_.pass_id], evidence.inputs)
        if not passages:
            raise ParityError("the candidate shows neither logits nor log-probabilities")
        sides.require_stock(analysis, pass_, min(passages))
        chosen = sides.with_stock(for_detection(passages.values()))
        with open_suspects(sides.reference, sides.weights) as suspect_runner:
            lineup = detection(suspect_runner, chosen, analysis)
        diagnosis.notes += suspect_runner.notes
        if not lineup.trials or lineup.stretches.max() + 1 < evidence.thresholds.fewest_cases:
            raise ParityError("the cases are too few" if lineup.trials else "no suspect applies to this model")
        diagnosis.detection = lineup
    sides.close()
    return diagnosis


def investigate(evidence: Evidence, failure: Failure | None, settings: Settings) -> Diagnosis:
    """From cheap to costly: the files' tensors, the loaded settings and tensors, each layer alone, and the suspects."""
    diagnosis = (DIAGNOSIS.of(evidence) or Diagnosis()).model_copy(update={"searched": True}, deep=True)
    with _or_note(diagnosis, "The checkpoints' tensors were not compared"):
        _compare_files(evidence, settings, diagnosis)
    if failure is None:  # some runtimes store their norms 1 higher, which only wrong outputs make a fault
        diagnosis.tensors = [each for each in diagnosis.tensors if each.fate != "shifted"]
        return diagnosis
    sides = _Sides(evidence, failure.analysis.comparison, settings, None)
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
    fates = conversion.tensors if (conversion := CONVERSION.of(evidence)) else None
    here = not {parse_engine(side).kind for side in (settings.candidate, settings.reference)} & set(ELSEWHERE)
    if fates is None and settings.candidate_model and here:
        fates = compare_tensors(checkpoint_of(settings, "reference"), checkpoint_of(settings, "candidate").folder)
    diagnosis.tensors = [each for each in fates or [] if each.fate in SUSPICIOUS and each.role in ("text", "mtp")]


class _Inspection:
    def __init__(self, sides: _Sides, failure: Failure, diagnosis: Diagnosis) -> None:
        self.sides, self.failure, self.diagnosis = sides, failure, diagnosis
        self.evidence, self.pass_ = sides.evidence, failure.pass_
        self.index = by_strength(failure)[0][0]
        self.item = self.pass_.items[self.index]
        self.settings: dict[str, Value] = {}
        self.watched: ScoringRequest | None = None
        self.has_tensors = False

    def candidate(self) -> None:
        """All that needs the candidate is done in one visit, so that one model is in memory at a time."""
        inputs, folder = self.evidence.inputs, self.sides.scratch.path
        span, checkpoint = self.item.span(inputs, self.pass_.spec.action_head), self.sides.reference.checkpoint
        (tensors := folder / "tensors").mkdir()
        with self.sides.candidate() as worker:
            self.settings = worker.apply(read_settings)
            if self.sides.comparison.weights != "unknown":
                live = worker.apply(changed_tensors, checkpoint, tensors)
                # Where the reference holds the candidate's weights, they cannot be what sets the two apart.
                live = live if self.sides.comparison.weights != "candidate" else []
                self.diagnosis.tensors = list({each.name: each for each in (*live, *self.diagnosis.tensors)}.values())
                self.has_tensors = bool(live)
            length = worker.apply(watch, span, self._decoding(), inputs.vocab_size, folder / "hooks.safetensors")
        if length > span.start:
            self.watched = (
                ScoringRequest(span.ids[:length]) if length < len(span.ids) else replace(alone(span), start=0)
            )

    def _decoding(self) -> tuple[list[list[int]], Sampling] | None:
        if self.pass_.spec.kind == "prefill":
            return None
        inputs, given, case = self.evidence.inputs, self.evidence.settings, self.item.case
        batch = next((batch for batch in batches(inputs, self.pass_.spec.batch) if case in batch), [case])
        sampling = greedy(
            inputs, self.pass_.spec.max_tokens or inputs.cases[case].max_tokens or given.max_tokens, given.seed
        )
        return [inputs.cases[each].ids for each in batch], sampling

    def layers(self) -> None:
        sides, precision = self.sides, self.failure.analysis.precision
        if self.watched is None:
            raise ParityError("the candidate does not run it through torch or MLX modules that can be watched")
        sides.require_stock(self.failure.analysis, self.pass_, self.index)
        case, mixture = self.evidence.inputs.cases[self.item.case].id, len(self.pass_.reference.router_margin) > 0
        hooks = sides.scratch.path / "hooks.safetensors"
        self.diagnosis.location = locate(sides.reference, sides.weights, self.watched, hooks, precision, case, mixture)
        if self.diagnosis.location is None:
            raise ParityError("its layers are not laid out as the reference's")

    def suspects(self) -> None:
        sides, evidence, diagnosis = self.sides, self.evidence, self.diagnosis
        sides.require_stock(self.failure.analysis, self.pass_, self.index)
        passages = passages_of(self.pass_, self.failure.analysis.positions[self.pass_.pass_id], evidence.inputs)
        with open_suspects(sides.reference, sides.weights, sides.scratch.path / "tensors") as suspect_runner:
            ours = suspect_runner.worker.apply(read_settings)
            differing = (name for name in ours if self.settings.get(name, ours[name]) != ours[name])
            diagnosis.settings = {name: (ours[name], self.settings[name]) for name in sorted(differing)}
            if not passages:
                raise ParityError("the candidate shows no finite logits or log-probabilities there")
            items = (item for comparison in evidence.comparisons for pass_ in comparison.passes for item in pass_.items)
            ran = sum(len(item.span(evidence.inputs).ids) + CALL_TOKENS for item in items)
            layer = only_layer(diagnosis.location, DiagnosisThresholds.of(evidence.thresholds))
            inquiry = Inquiry(suspect_runner, self.failure, passages, diagnosis, max(ALLOWANCE * ran, LEAST_ALLOWANCE))
            lineups = inquiry.run(layer, self.has_tensors)
        # Only now is it known that the suspects left the reference as it was.
        diagnosis.screening, diagnosis.confirmation = lineups
        diagnosis.notes += [note for note in suspect_runner.notes if note not in diagnosis.notes]
