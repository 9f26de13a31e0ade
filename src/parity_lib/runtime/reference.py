"""The live reference: float32 scores, the stock path at the candidate's precision, and the floor between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_code, fingerprint_value
from parity_lib.common.precision import Precision
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Provenance, SequenceOutput
from parity_lib.core.evidence.scores import Scores
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.generation import Sampling
from parity_lib.core.passes import PassSpec
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime import cache, memory
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.outputs import decode_all, walks
from parity_lib.runtime.provenance import describe_side
from parity_lib.runtime.runner import REORDERINGS, Load, WeightMismatch, Weights
from parity_lib.runtime.scoring import Job, Scoring
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.weights.sources import own_weights
from parity_lib.runtime.worker import Loaded, Worker

Requests = tuple[PassSpec, list[SequenceOutput]]


@dataclass(frozen=True)
class Visit:
    """Jobs for one load of the reference, and what takes their results."""

    request: Load
    jobs: Callable[[], Sequence[Job]]
    keep: Callable[[list[Any]], None]


Due = list[tuple[Visit, Sequence[Job]]]


def _walk(worker: Worker, scorings: list[Scoring], due: Due, keep_logits: bool) -> None:
    if scorings or due:
        found = iter(worker.score(scorings, keep_logits, [job for _, jobs in due for job in jobs]))
        for visit, jobs in due:
            visit.keep([next(found) for _ in jobs])


class Reference:
    """Scores spans, one loaded model at a time, from the cache where it can."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.settings, self.inputs = settings, inputs
        self.checkpoint = checkpoint_of(settings, "reference")
        self.plain, named = self.checkpoint.stock_engine, parse_engine(settings.reference)
        self.engine = self.plain if named == TORCH else named
        self.device = settings.reference_device or settings.device
        self.scratch = cache.Scratch()
        self.side: Provenance
        self.takes_dtype = True
        self.over: str | None = None
        """A note, if it took more memory than it was to."""
        self.identity = [
            self.checkpoint.fingerprint(),
            self.checkpoint.tokenizer_fingerprint(),
            fingerprint_code("engines", "runtime", "core/evidence"),
        ]
        self.own_weights = own_weights(self.checkpoint)
        self.float64_matters = True
        """False once the workload has shown that the other reordering gives a far higher floor."""
        self.may_have_the_bits: Callable[[str | None], bool] = lambda _canary: True
        """Whether the candidate at hand may equal a stock path that has this canary."""
        self.scored: dict[tuple[Load, ScoringRequest, str | None], Scores] = {}
        self.in_any_order: set[Path] = set()
        self.waiting: list[Visit] = []
        """They are made in this order: each while its model is next loaded to score, or else by `visit`."""

    def serving(self, settings: Settings, inputs: Inputs) -> Self:
        """For another candidate. It loads a model only for tokens that no earlier one ran."""
        self.settings, self.inputs = settings, inputs
        self.scored = {key: scores for key, scores in self.scored.items() if scores.path not in self.in_any_order}
        return self

    def forget_other_weights(self) -> None:
        """Drop the scores that only an earlier candidate could use."""
        for key in [key for key in self.scored if key[0].weights != self.own_weights]:
            self.scored.pop(key).path.unlink(missing_ok=True)

    def weight_mismatch(self, weights: Weights) -> WeightMismatch | None:
        if any(request.weights.fingerprint == weights.fingerprint != "" for request, *_ in self.scored):
            return None
        request = memory.fitted(Load(TORCH, self.checkpoint, "float32", "cpu", weights=weights), self.settings)
        with open_worker(TORCH, "reference") as worker:
            return worker.weight_mismatch(request, self.inputs)

    def request(self, dtype: Precision, weights: Weights | None = None) -> Load:
        """The reference engine, or the stock one where that engine cannot take this dtype or these weights."""
        able = weights is None and (self.takes_dtype or dtype == "float32")
        engine = self.engine if able else self.plain
        weights = weights and replace(weights, rounds_activations=weights.rounds_activations and dtype != "float32")
        return Load(engine, self.checkpoint, dtype, self.device, weights=weights or self.own_weights)

    def exact(self, spans: list[ScoringRequest], weights: Weights | None) -> list[Scores]:
        return self.score(self.request("float32", weights), spans, "reference in float32")

    def floor_paths(self, dtype: Precision, weights: Weights | None = None) -> list[Load]:
        """The honest paths whose distance from float32 is the noise floor at this precision."""
        request = self.request(dtype, weights)
        if dtype != "float32":
            return [request]
        return [replace(request, engine=self.plain, reordering=kind) for kind in REORDERINGS]

    def floor(self, path: Load, spans: list[ScoringRequest], weights: Weights | None) -> list[Scores]:
        """The errors of such a path. In float32 they are within the stock engine."""
        request = self.request("float32", weights)
        if path.reordering:
            exact = self.score(replace(request, engine=self.plain), spans, "floor (float32)")
            return self.score(path, spans, f"floor ({path.reordering})", exact)
        return self.score(path, spans, f"stock path in {path.dtype}", self.exact(spans, weights))

    def decode(
        self, asked: Sequence[Requests], sampling: Sampling, dtype: Precision
    ) -> list[list[SequenceOutput] | None]:
        """The stock path's own decoding, for a bit-for-bit comparison."""
        folder, label = self.scratch.path, f"stock path in {dtype}"
        with self.open(self.request(dtype)) as (worker, loaded):
            return [
                decode_all(worker, self.inputs, spec, items, sampling, folder, label).items
                if loaded.generates
                else None
                for spec, items in asked
            ]

    def visit(self, visits: Sequence[Visit] = ()) -> None:
        """Make these, after all that are waiting."""
        self.waiting += visits
        while self.waiting:
            if due := self._due(request := self.waiting[0].request):
                with self.open(request) as (worker, _):
                    _walk(worker, [], due, keep_logits=False)

    def _due(self, request: Load) -> Due:
        """Take the next visits that are for this load. One that has no jobs is dropped."""
        visits = []
        while self.waiting and self.waiting[0].request == request:
            visits.append(self.waiting.pop(0))
        return [(visit, jobs) for visit in visits if (jobs := visit.jobs())]

    @contextmanager
    def open(self, request: Load, whole: bool = False) -> Iterator[tuple[Worker, Loaded]]:
        """It is streamed if it does not fit. Work that reads or changes its weights must ask for it `whole`."""
        request = memory.fitted(request, self.settings)
        if whole and request.streamed:
            raise ParityError(f"the reference must be held whole, and {memory.shortage(self.settings, request)}")
        if not request.streamed and self.settings.memory_gb and (lack := memory.shortage(self.settings, request)):
            self.over = self.over or f"This reference cannot be streamed, so it was held whole: {lack}."
        if request.engine == TORCH:
            request = replace(request, gpu_bytes=memory.weight_bytes(request))
        with open_worker(request.engine, "reference") as worker:
            loaded = worker.load(request, self.inputs)
            if not loaded.scores:
                raise ParityError("reference: it needs logits(ids), to score the candidate's tokens")
            if loaded.drops_segments:
                raise ParityError("reference: the cases have segments, so it needs logits(ids, token_type_ids)")
            found = {loaded.parameter_precision, loaded.output_precision} - {None, "float32"}
            if (
                request.dtype == "float32"
                and found
                and (request.engine != self.plain or loaded.parameter_precision in found)
            ):
                raise ParityError(
                    f"reference: asked for float32, it ran in {found.pop()} or TF32; a reference needs true float32"
                )
            if request.engine == self.engine:
                self.takes_dtype = loaded.takes_dtype
            if not hasattr(self, "side"):
                self.side = describe_side(request, loaded)
            yield worker, loaded
            if worker.canary() != loaded.canary:
                raise ParityError(
                    "reference: it gave other logits for the same tokens at the end of its pass than at the start; "
                    "a reference must repeat bit for bit (is dropout on?)"
                )

    def score(
        self, request: Load, spans: list[ScoringRequest], label: str, against: list[Scores] | None = None
    ) -> list[Scores]:
        """Without `against`, the whole logits are kept; with it, only the errors."""
        keys = [(request, span, against[index].digest if against else None) for index, span in enumerate(spans)]
        if new := [index for index, key in enumerate(keys) if key not in self.scored]:
            baselines = against and [against[index] for index in new]
            found = self._run(request, [spans[index] for index in new], label, baselines)
            self.scored |= {keys[index]: scores for index, scores in zip(new, found, strict=True)}
        return [self.scored[key] for key in keys]

    def _run(
        self, request: Load, spans: list[ScoringRequest], label: str, against: list[Scores] | None
    ) -> list[Scores]:
        shared = request.engine.kind != "function"
        rows = sum(len(self.inputs.positions(span)) for span in spans)
        bulky = 4 * rows * self.inputs.vocab_size > cache.SHARE_FOR_LOGITS * cache.cache_cap()
        paths, fresh = [], {}
        with self.open(request) as (worker, loaded):
            # The canary is in the key, so a change that no fingerprint or version shows still misses the cache.
            how = [request.engine.name, request.dtype, request.reordering, request.weights.key, self.inputs.stride > 1]
            any_order = request.dtype != "float32" and not self.may_have_the_bits(loaded.canary)
            key = [self.identity, how, any_order, loaded.environment, loaded.device, loaded.canary]
            for index, span in enumerate(spans):
                baseline = against[index] if against else None
                name = fingerprint_value([key, astuple(span), baseline and baseline.digest])
                paths.append(path := self.scratch.path / f"{name}.safetensors")
                if not (path.exists() or (shared and cache.fetch(path))):
                    compact = path.with_suffix(".compact") if shared and bulky and not against else None
                    if compact and not compact.exists():
                        cache.fetch(compact)
                    fresh[path] = Scoring(span, path, baseline.path if baseline else None, compact, any_order)
            for call in track(walks([*fresh.values()], loaded.streamed), label):
                _walk(worker, call, self._due(request), keep_logits=not against)
                for each in call if shared else []:  # at once, so that a run that is stopped loses only one call
                    cache.keep(each.compact if each.compact and each.compact.exists() else each.path)
            _walk(worker, [], self._due(request), keep_logits=False)
        self.in_any_order |= set(paths if any_order else ())
        scores = [Scores(path) for path in paths]
        if any(score.missing_rows for score in scores):
            raise ParityError("reference: logits(ids) did not give one row for each id")
        return scores
