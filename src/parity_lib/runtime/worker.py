"""One loaded model, and the jobs that are run on it. Logits go to disk; only small results come back."""

import atexit
import gc
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from safetensors.numpy import save_file

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import environment, fingerprint_array, fingerprint_file, fingerprint_files
from parity_lib.common.precision import Precision, precision_of_values
from parity_lib.common.timing import stopwatch
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import OwnTokens, SequenceOutput
from parity_lib.core.evidence.scores import Scores, write_scores
from parity_lib.core.evidence.trace import Question, ScoringRequest
from parity_lib.core.generation import Generation, Sampling
from parity_lib.core.plugins import engines
from parity_lib.runtime import function as custom
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.generations import item_of
from parity_lib.runtime.hardware import prefer_fast_blas
from parity_lib.runtime.runner import Load, Runner, WeightMismatch, WeightMismatchError
from parity_lib.runtime.scoring import Decided, Job, Scorer, Scoring
from parity_lib.runtime.tokens import encoding as tokens
from parity_lib.runtime.tokens.own import compare_tokens
from parity_lib.workloads import Workload

P = ParamSpec("P")
R = TypeVar("R")
WORTH_COLLECTING = 2**24
"""In bytes of weights. In the caller's process a collection walks all of its libraries."""
CANARY_TOKENS = 8
CANARY_QUESTIONS = 3
NO_SEGMENTS = "The candidate takes no token_type_ids, so it ran without the segments that the reference had."


@dataclass(frozen=True)
class Loaded:
    scores: bool
    generates: bool
    takes_dtype: bool
    quantized: bool
    parameter_precision: Precision | None
    output_precision: Precision | None
    canary: str | None
    device: str
    environment: dict[str, str]
    notes: tuple[str, ...]
    source: str | None
    """The fingerprint of the file that holds the user's function."""
    order: tuple[str, ...]
    batches: bool
    one_loop: bool
    details: dict[str, str]
    shows_drafter: bool
    drops_segments: bool = False
    """Whether the cases have segments that it cannot be given."""
    streamed: bool = False
    features: frozenset[str] = frozenset()
    presumed_order: bool = False
    pads: bool = False
    weight_bytes: int | None = None


class Worker:
    """`open_worker` gives a stand-in that has these methods, and calls them in the engine's process."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        if owns_process:
            atexit.register(gc.unfreeze)  # or Triton, which torch imports where it can, lists its objects as leaked
        self.runner = Runner()
        self.inputs: Inputs
        self.decided: Decided = {}
        self.checkpoint: Checkpoint
        self.large = True
        # Read now: the libraries that this process has loaded stay, whatever is installed later.
        self.environment = environment()
        prefer_fast_blas()

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.runner, self.inputs, self.decided)

    def devices(self, engine: str) -> list[str]:
        return engines()[engine].implementation().working_devices()

    def apply(self, job: Callable[Concatenate[Runner, P], R], /, *arguments: P.args, **options: P.kwargs) -> R:
        """Run `job(runner, *arguments)` beside the model."""
        return job(self.runner, *arguments, **options)

    def encode(self, workload: Workload, checkpoint: Checkpoint, max_tokens: int, seed: int) -> Inputs:
        if checkpoint.task == "decision":
            return engines()[checkpoint.stock_engine.kind].implementation().encode_workload(workload, checkpoint)
        return tokens.encode_workload(workload, checkpoint, max_tokens, seed)

    def detokenize(self, checkpoint: Checkpoint, texts: Sequence[tuple[list[int], list[int]]]) -> list[list[str]]:
        """The pieces of each run of tokens, given the tokens before it."""
        tokenizer = tokens.load_tokenizer(checkpoint)
        return [tokens.pieces(tokenizer, ids, before) for before, ids in texts]

    def load(self, request: Load, inputs: Inputs) -> Loaded:
        self.unload()
        if request.engine.kind == "function" and inputs.task != "decision":
            self.runner = custom.load(request)
        else:  # a decision model's own engine also takes a user's function
            spec = request.checkpoint.stock_engine if inputs.task == "decision" else request.engine
            self.runner = engines()[spec.kind].implementation().load(request)
        for addition in request.additions:
            addition.attach(self.runner, request, inputs)
        self.inputs, self.checkpoint = inputs, request.checkpoint
        self.large = request.checkpoint.size > WORTH_COLLECTING
        return self._describe(request)

    def switch(self, request: Load) -> None:
        """Call the user's function again without running its file again, so that its globals live on."""
        assert self.runner.function is not None
        engine = replace(request.engine, function=self.runner.function)
        self.load(replace(request, engine=engine), self.inputs)

    def _describe(self, request: Load) -> Loaded:
        runner, source = self.runner, custom.source_file(request.engine)
        canary = self._canary() if runner.scores else None
        if request.streamed and canary is not None and np.isnan(canary).all():
            raise ParityError(
                "its logits are NaN when it holds one layer at a time, as when a model reads a layer's weights from "
                "outside that layer; raise memory_gb so that it fits whole"
            )
        drops_segments = not runner.takes_segments and any(case.segments for case in self.inputs.cases)
        return Loaded(
            scores=runner.scores,
            generates=runner.generate is not None and self.inputs.task == "causal",
            takes_dtype=runner.takes_dtype,
            quantized=runner.quantized,
            parameter_precision=runner.precision,
            output_precision=None if canary is None or not np.isfinite(canary).any() else precision_of_values(canary),
            canary=None if canary is None else fingerprint_array(canary)["sha256"],
            device=runner.device,
            environment=self.environment,
            notes=(*runner.notes, NO_SEGMENTS) if drops_segments else runner.notes,
            source=fingerprint_file(source) if source else None,
            order=runner.order,
            batches=runner.batches,
            one_loop=runner.one_loop,
            details=runner.details,
            shows_drafter=runner.draft_logits is not None,
            drops_segments=drops_segments,
            streamed=runner.together is not None,
            features=runner.features,
            presumed_order=runner.presumed_order,
            pads=runner.padded is not None,
            weight_bytes=runner.weight_bytes,
        )

    def weight_mismatch(self, request: Load, inputs: Inputs) -> WeightMismatch | None:
        try:
            self.load(request, inputs)
        except WeightMismatchError as error:
            return error.found
        return None

    def unload(self) -> None:
        self.forget()
        if not self.runner.scores and self.runner.generate is None:
            return
        self.runner = Runner()
        if self.owns_process or self.large:
            gc.collect()
        if self.owns_process:
            gc.freeze()  # what is left is the libraries, which later collections need not walk again
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            sys.modules["torch"].cuda.empty_cache()
        if "mlx.core" in sys.modules:
            sys.modules["mlx.core"].clear_cache()

    def forget(self) -> None:
        """Drop the batches that were answered, so that the next pass runs the model again."""
        self.decided = {}

    def canary(self) -> str:
        return fingerprint_array(self._canary())["sha256"]

    def _canary(self) -> Array:
        if self.runner.decide is not None:
            shortest = sorted(self.inputs.cases, key=lambda case: len(case.ids))[:CANARY_QUESTIONS]
            rows = self.runner.decide([case.decision.question for case in shortest if case.decision])
            return np.concatenate([logits for row in rows for logits in row])
        ids = self._canary_ids()
        logits = self.scorer.logits(ids)
        if len(logits) != self.scorer.rows(ids):
            raise ParityError(
                f"logits(ids) gave {len(logits)} rows for {len(ids)} ids; expected {self.scorer.rows(ids)}"
            )
        return logits

    def _canary_ids(self) -> list[int]:
        """The same for every workload, so that the canary can be part of a cache key."""
        if self.inputs.task == "classifier":  # some read their answer at a closing token, so they need a whole case
            return min((case.ids for case in self.inputs.cases), key=len)
        return [self.inputs.vocab_size * (step + 1) // (CANARY_TOKENS + 2) for step in range(CANARY_TOKENS)]

    def own_tokens(self, workload: Workload, checkpoint: Checkpoint | None, seed: int) -> OwnTokens | None:
        """`checkpoint` is the candidate's, where that is not the reference's."""
        tokenizer = self.runner.tokenizer
        if tokenizer is None and checkpoint is not None and checkpoint.has_tokenizer:
            tokenizer = tokens.load_tokenizer(checkpoint)
        if tokenizer is None:
            return None
        fingerprints = tokens.tokenizer_fingerprints(tokenizer)
        if fingerprints["vocabulary"] != self.inputs.fingerprints["vocabulary"]:
            raise ParityError(
                "the vocabularies do not match: the candidate's tokenizer numbers its tokens differently from the "
                "reference's; compare models that share a tokenizer"
            )
        if self.runner.own_tokens is not None:
            return self.runner.own_tokens(self.inputs)
        differing, departures = compare_tokens(workload, self.inputs, tokenizer, seed)
        return OwnTokens(
            differing=differing,
            departures=departures,
            template=fingerprints["template"],
            stop_ids=tokens.stop_ids(checkpoint, tokenizer) if checkpoint and self.inputs.task == "causal" else None,
        )

    def score(self, scorings: Sequence[Scoring], keep_logits: bool, beside: Sequence[Job] = ()) -> list[Any]:
        return self.scorer.score(scorings, keep_logits, beside)

    def score_padded(self, scorings: Sequence[Scoring], pad: int) -> None:
        self.scorer.score_padded(scorings, pad)

    def generate(self, cases: list[SequenceOutput], sampling: Sampling, paths: list[Path]) -> list[SequenceOutput]:
        """Fill in these items in one call. Where the engine shows the logits of each step, they go to `paths`."""
        assert self.runner.generate is not None
        own = [case.sampling or sampling for case in cases]
        prompts = [case.prompt(self.inputs) for case in cases]
        generations = list(self.runner.generate(prompts, own[0] if len(set(own)) == 1 else own))
        if len(generations) != len(cases) or not all(hasattr(generation, "tokens") for generation in generations):
            raise ParityError(
                f"generate(prompts, sampling) must return one Generation for each of the {len(cases)} prompts"
            )
        items = []
        for row, (case, generation, path) in enumerate(zip(cases, generations, paths, strict=True)):
            item = item_of(case, row, generation, own[row], self.inputs)
            if getattr(generation, "logits", None) is not None:
                steps, span = self._steps(generation, item), ScoringRequest((), stride=item.span(self.inputs).stride)
                write_scores(path, [steps], len(steps), span, None, keep_logits=True)
                item.digest = Scores(path).digest
            items.append(item)
        return items

    def _steps(self, generation: Generation, item: SequenceOutput) -> Array:
        """A row for each target. That of a stop token which was left off is a filler, and the checks pass over it."""
        logits = (
            self.scorer.checked(generation.logits) if item.tokens else np.empty((0, self.inputs.vocab_size), np.float32)
        )
        if len(logits) - len(generation.tokens) not in (0, item.ending == "silent"):
            raise ParityError(f"a Generation has {len(generation.tokens)} tokens and {len(logits)} rows of logits")
        return np.pad(logits[: len(item.tokens)], ((0, len(item.targets) - len(item.tokens)), (0, 0)))

    def kernel_calls(self) -> Counter[str]:
        return self.runner.kernel_calls() if self.runner.kernel_calls else Counter()

    def export_weights(self, folder: Path) -> str | None:
        """Write the dequantized tensors, and return their fingerprint. None if the engine does not show them."""
        if self.runner.weights is None:
            return None
        folder.mkdir()
        shapes = {name: shape for name, (_, shape) in self.checkpoint.tensors().items()}
        converted = self.runner.weights_for_the_reference
        for name, tensor in converted(self.checkpoint) if converted else self.runner.weights(shapes):
            save_file({"value": to_float32(tensor)}, folder / f"{name}.safetensors")
        return fingerprint_files(folder, folder.iterdir())

    def seconds(self, ids: list[int], sampling: Sampling | None, batch: Sequence[Question] = ()) -> tuple[float, int]:
        """The time to score these ids, to decode from them or to answer a batch; and the tokens that it generated."""
        runner = self.runner

        def work() -> int:
            if sampling is not None and runner.generate is not None:
                return len(runner.generate([ids], sampling)[0].tokens)
            if runner.decide is not None:
                runner.decide(batch)
            else:
                output = runner.forward(ids)
                to_float32(output[..., :1] if hasattr(output, "shape") else [])  # a lazy library computes when read
            return 0

        tokens, seconds = stopwatch(work, runner.synchronize)
        return seconds, tokens
