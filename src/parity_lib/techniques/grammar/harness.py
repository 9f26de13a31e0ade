"""The candidate's side: a model, the function that makes its processors, and the trials that are run on them."""

import importlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign
from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.generation import Generation, Sampling
from parity_lib.runtime import function as custom
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.runner import Load, Runner
from parity_lib.techniques.grammar.evidence import Failure, Scenario
from parity_lib.techniques.grammar.grammars import Grammar
from parity_lib.techniques.grammar.oracle import Compiled
from parity_lib.techniques.grammar.processor import GrammarProcessor
from parity_lib.techniques.grammar.scripts import SyntheticTest
from parity_lib.techniques.grammar.watch import Processor, ProcessorError, Watch, Watched
from parity_lib.techniques.speculative.drafting import Drafting, adapter_for

Row = tuple[int, int | None]
"""A case, and its grammar."""
SCALES = (1.0, 8.0, 32.0)
BANNED_SHARE = 0.02
CONTRACT = "must take (grammar), or (grammars) for a list with one for each row, and return a logits processor"


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def engine_for(_runner: Runner, spec: EngineSpec) -> str | None:
    """Where the processors of a user's function belong, going by its file's imports. None if it loads a model."""
    function = custom.find_function(spec)
    if _parameters(function)[:1] == ["model"]:
        return None
    names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    imported = {value.__name__.partition(".")[0] for value in names.values() if inspect.ismodule(value)}
    return "mlx" if imported & {"mlx", "mlx_lm"} else "torch"


def start(runner: Runner, request: Load, inputs: Inputs, grammars: list[Grammar], maker: EngineSpec | None) -> str:
    """Set up the harness, and return the name of the library that decodes."""
    if runner.driven is None:
        raise ParityError(
            f"{request.engine.name} must return a transformers or mlx-lm model: those take logits processors"
        )
    runner.kept[Harness.__name__] = harness = Harness(
        runner, request, Compiled(request.checkpoint, inputs, grammars), maker
    )
    return harness.driver.NAME


class Harness:
    def __init__(self, runner: Runner, request: Load, compiled: Compiled, maker: EngineSpec | None) -> None:
        self.model, self.framework, self.request = runner.driven, runner.framework, request
        self.compiled, self.inputs = compiled, compiled.inputs
        self.driver: Any = importlib.import_module(f"{__package__}.on_{runner.framework}")
        self.function: Callable[..., Any] = GrammarProcessor if maker is None else custom.find_function(maker)
        names = _parameters(self.function)
        self.takes_list = names[:1] == ["grammars"]
        self.options = {"tokenizer": compiled.tokenizer} if "tokenizer" in names[1:] else {}
        try:
            inspect.signature(self.function).bind(None, **self.options)
        except TypeError:
            raise ParityError(f"{maker and maker.name} {CONTRACT}") from None
        self.drafter: Any = None
        self.has_worked = False

    def mixes_rows(self) -> bool:
        return self.driver.PER_ROW or self.takes_list

    def load_drafter(self, drafting: Drafting) -> None:
        if drafting.checkpoint is not None:
            request = replace(self.request, engine=TORCH, checkpoint=drafting.checkpoint)
            self.drafter = adapter_for(self.framework).load_drafter(request, None).driven

    def _make(self, rows: list[Watched]) -> Processor:
        grammars = [None if row.grammar is None else self.compiled.grammar(row.grammar) for row in rows]
        if not self.takes_list and grammars[0] is None:
            return lambda _tokens, logits: logits
        with _blamed():
            processor = self.function(grammars if self.takes_list else grammars[0], **self.options)
            if not callable(processor):
                raise ParityError(f"it returned a {type(processor).__name__}, and {CONTRACT}")
        return processor

    def _rows(self, trial: Scenario, rows: Sequence[Row]) -> list[Watched]:
        return [
            Watched(trial, case, grammar, self.inputs.cases[case].ids, row) for row, (case, grammar) in enumerate(rows)
        ]

    def _shares(self, rows: list[Watched]) -> list[list[Watched]]:
        """The rows that each processor serves."""
        if self.driver.PER_ROW:
            return [[row] for row in rows]
        if self.takes_list:
            return [rows]
        grammars = dict.fromkeys(row.grammar for row in rows if row.grammar is not None)
        return [[row for row in rows if row.grammar == grammar] for grammar in grammars]

    @contextmanager
    def _attempt(self, rows: list[Watched]) -> Iterator[None]:
        """An exception is a finding, unless nothing has worked yet: then the run was set up wrongly."""
        try:
            yield
        except (ParityError, MemoryError):
            raise
        except Exception as error:
            own = isinstance(error, ProcessorError)
            cause = error.__cause__ if own and error.__cause__ else error
            kind = type(cause).__name__
            if not self.has_worked and not any(row.calls for row in rows):
                if not own:
                    raise
                where = f"in {self.driver.NAME}, where the parameter engine put it"
                failure = RuntimeError(f"the processor did not start {where}: {kind}: {cause}")
                raise failure.with_traceback(cause.__traceback__) from None
            message = f"{kind}: {foreign(cause)}".removesuffix(": ")
            rows[0].failure = Failure(of="processor" if own else "engine", message=message)
        self.has_worked = True

    def free(self, case: int, sampling: Sampling) -> list[int]:
        (generation,) = self.driver.generate(self.model, [self.inputs.cases[case].ids], sampling, [])
        return list(generation.tokens)

    def decode(self, trial: Scenario, wanted: list[Row], sampling: Sampling) -> list[Watched]:
        rows = self._rows(trial, wanted)
        batches = [rows] if self.mixes_rows() else self._shares(rows)
        if trial == "batch":
            batches = [batch for batch in batches if len(batch) > 1]
        for batch in batches:
            with self._attempt(batch):
                watches = [Watch(self._make(share), share) for share in self._shares(batch)]
                _keep(batch, self.driver.generate(self.model, [row.prompt for row in batch], sampling, watches))
        return [row for batch in batches for row in batch]

    def speculate(self, wanted: Row, draft: str, sampling: Sampling) -> list[Watched]:
        rows = self._rows("speculation", [wanted])
        with self._attempt(rows):
            watch = Watch(self._make(rows), rows)
            how = (draft, self.drafter, rows[0].prompt, sampling, watch, self.inputs.vocab_size)
            _keep(rows, [self.driver.speculate(self.model, *how)])
        return rows

    def synthetic(self, synthetic: SyntheticTest, seed: int) -> list[Watched]:
        logits = _random_logits(self.inputs.vocab_size + synthetic.extra_columns, seed)
        processors: list[Processor] = []
        watched: list[Watched] = []
        for request in synthetic.requests:
            shares = self._shares(self._rows(synthetic.trial, synthetic.rows))
            rows = [row for share in shares for row in share]
            for row in rows:
                row.prompt = request.prompts[row.row]
            watched += rows
            with self._attempt(rows):
                with _blamed():
                    for processor in processors:
                        getattr(processor, "reset", lambda: None)()
                processors = processors or [self._make(share) for share in shares]
                watches = [Watch(processor, share) for processor, share in zip(processors, shares, strict=True)]
                for outputs in zip(*request.outputs, strict=True):
                    for watch in watches:
                        ids = [row.prompt + outputs[row.row] for row in watch.rows]
                        watch(*self.driver.arguments(self.model, ids, np.stack([next(logits) for _ in ids])))
        return watched

    def step_seconds(self, wanted: Row, sampling: Sampling, constrained: bool) -> float:
        """From one step's logits to the next, so that the prompt's prefill does not count."""
        (row,), ticks = self._rows("alone", [wanted]), []
        processor = self._make([row]) if constrained else lambda _tokens, logits: logits

        def ticking(tokens: Any, logits: Any) -> Any:
            ticks.append(time.perf_counter())
            return processor(tokens, logits)

        self.driver.generate(self.model, [row.prompt], sampling, [ticking])
        # mlx-lm reaches the second step before it has computed the first, and with it the end of the prefill.
        return (ticks[-1] - ticks[2]) / (len(ticks) - 3)

    def call_seconds(self, wanted: Row, output: list[int], constrained: bool) -> float:
        """The processor alone, along an output, on logits that are ready."""
        (row,) = self._rows("alone", [wanted])
        processor = self._make([row]) if constrained else lambda _tokens, logits: logits
        logits, seconds = np.zeros((1, self.inputs.vocab_size), np.float32), 0.0
        for length in range(len(output)):
            arguments = self.driver.arguments(self.model, [row.prompt + output[:length]], logits)
            self.driver.wait(arguments[1])
            began = time.perf_counter()
            self.driver.wait(processor(*arguments))
            seconds += time.perf_counter() - began
        return seconds / len(output)


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ProcessorError from error


def _keep(rows: list[Watched], generations: list[Generation]) -> None:
    for row, generation in zip(rows, generations, strict=True):
        row.tokens, row.cycles = list(generation.tokens), list(generation.cycles or [])


def _random_logits(width: int, seed: int) -> Iterator[Array]:
    """Rows of several sizes. In every fourth, some tokens are closed already, as an earlier processor leaves them."""
    rng = np.random.default_rng(seed)
    pool = rng.standard_normal(2 * width, np.float32)
    banned = rng.random(2 * width) < BANNED_SHARE
    while True:
        start = int(rng.integers(width))
        row = pool[start : start + width] * np.float32(rng.choice(SCALES))
        yield np.where(banned[start : start + width], np.float32(-np.inf), row) if rng.integers(4) == 0 else row
