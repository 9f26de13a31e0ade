"""The live reference: float32 scores, the stock path at the candidate's precision, and the floor between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace

from parity_lib.collect import cache
from parity_lib.collect.passes import decode_all
from parity_lib.collect.prepare import checkpoint_of
from parity_lib.collect.provenance import describe_side
from parity_lib.engines.base import REORDERINGS, Load, Misfit, Weights
from parity_lib.engines.host import open_session
from parity_lib.engines.session import Loaded, Session
from parity_lib.engines.spec import MLX, TORCH, parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Item, Mode, Side
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.trace import Span
from parity_lib.fingerprints import fingerprint_code, fingerprint_value
from parity_lib.precision import Precision
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings


class Reference:
    """Scores spans, one loaded model at a time, from the cache where it can."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.settings, self.inputs = settings, inputs
        self.checkpoint = checkpoint_of(settings, "reference")
        self.plain, named = self.checkpoint.stock_engine, parse_engine(settings.reference)
        self.engine = self.plain if named == TORCH else named
        self.scratch = cache.Scratch()
        self.side: Side
        self.takes_dtype = True
        self.identity = [
            self.checkpoint.fingerprint(),
            self.checkpoint.tokenizer_fingerprint(),
            fingerprint_code("engines", "evidence"),
        ]
        self.own_weights = self._dequantized() if self.checkpoint.mlx_quantized else Weights()

    def _dequantized(self) -> Weights:
        """A checkpoint that exists only quantized: the torch reference holds its weights as plain floats."""
        folder, request = self.scratch.path / "weights", Load(MLX, self.checkpoint, "float32", self.settings.device)
        with open_session(MLX, "reference") as session:
            session.load(request, self.inputs)
            weights = Weights(folder, fingerprint=session.export_weights(folder) or "")
        if misfit := self.misfit(weights):
            raise ParityError(
                f'"{self.checkpoint.name}" exists only quantized, and torch cannot hold it: {misfit.reason}'
            )
        return weights

    def misfit(self, weights: Weights) -> Misfit | None:
        with open_session(TORCH, "reference") as session:
            return session.misfit(Load(TORCH, self.checkpoint, "float32", "cpu", weights=weights), self.inputs)

    def request(self, dtype: Precision, weights: Weights | None = None) -> Load:
        """The reference engine, or the stock one where that engine cannot take this dtype or these weights."""
        able = weights is None and (self.takes_dtype or dtype == "float32")
        engine = self.engine if able else self.plain
        return Load(engine, self.checkpoint, dtype, self.settings.device, weights=weights or self.own_weights)

    def exact(self, spans: list[Span], weights: Weights | None) -> list[Scores]:
        return self._score(self.request("float32", weights), spans, "reference in float32")

    def stock(self, spans: list[Span], weights: Weights | None, dtype: Precision, exact: list[Scores]) -> list[Scores]:
        return self._score(self.request(dtype, weights), spans, f"stock path in {dtype}", exact)

    def reordered(self, spans: list[Span], weights: Weights | None, exact: list[Scores]) -> list[list[Scores]]:
        """The float32 floor. It is measured within the stock engine, whichever engine gives the reference."""
        plain = replace(self.request("float32", weights), engine=self.plain)
        if self.request("float32", weights).engine != self.plain:
            exact = self._score(plain, spans, "floor (float32)")
        return [self._score(replace(plain, reordering=kind), spans, f"floor ({kind})", exact) for kind in REORDERINGS]

    def decode(self, modes: Sequence[Mode], sampling: Sampling, dtype: Precision) -> dict[Mode, list[Item]]:
        """The stock path's own decoding, for a bit-for-bit comparison."""
        with self.open(self.request(dtype)) as (session, loaded):
            return {
                mode: decode_all(
                    session, self.inputs, mode, sampling, self.scratch.path, f"stock path in {dtype}"
                ).items
                for mode in modes
                if loaded.generates
            }

    @contextmanager
    def open(self, request: Load) -> Iterator[tuple[Session, Loaded]]:
        with open_session(request.engine, "reference") as session:
            loaded = session.load(request, self.inputs)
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
                self.side = describe_side(request.engine, self.checkpoint, loaded)
            yield session, loaded
            if session.canary() != loaded.canary:
                raise ParityError(
                    "reference: it gave other logits for the same tokens at the end of its pass than at the start; "
                    "a reference must repeat bit for bit (is dropout on?)"
                )

    def _score(self, request: Load, spans: list[Span], label: str, against: list[Scores] | None = None) -> list[Scores]:
        """Without `against`, the whole logits are kept; with it, only the errors."""
        shared = request.engine.kind != "function"
        paths, fresh = [], []
        with self.open(request) as (session, loaded):
            # The canary is in the key, so a change that no fingerprint or version shows still misses the cache.
            weights = astuple(replace(request.weights, folder=None))
            how = [request.engine.name, request.dtype, request.reordering, weights]
            key = [self.identity, how, loaded.environment, loaded.device, loaded.canary]
            for index in track(range(len(spans)), label):
                baseline = against[index] if against else None
                name = fingerprint_value([key, astuple(spans[index]), baseline and baseline.digest])
                paths.append(path := self.scratch.path / f"{name}.safetensors")
                if not (path.exists() or (shared and cache.fetch(path))):
                    session.score(spans[index], path, baseline.path if baseline else None, baseline is None)
                    fresh.append(path)
        for path in fresh if shared else []:
            cache.keep(path)
        scores = [Scores(path) for path in paths]
        if any(score.missing_rows for score in scores):
            raise ParityError("reference: logits(ids) did not give one row for each id")
        return scores
