"""The steps of a grammar report: plan the synthetic tests, watch the processor, replay its calls, and time it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from parity_lib.common.errors import ParityError, require_modules
from parity_lib.common.fingerprints import fingerprint_file, fingerprint_value
from parity_lib.common.privacy import publishable
from parity_lib.common.progress import track
from parity_lib.common.steps import step
from parity_lib.common.timing import take_turns
from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, Provenance, Timing
from parity_lib.core.generation import Sampling
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime import function as custom
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.latency import timed
from parity_lib.runtime.provenance import describe_side
from parity_lib.runtime.runner import Load
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.worker import Worker
from parity_lib.techniques.grammar import jobs
from parity_lib.techniques.grammar.evidence import MASKS, OPTIONAL, Masks, Scenario
from parity_lib.techniques.grammar.grammars import Grammar, assign_grammars
from parity_lib.techniques.grammar.parameters import LIBRARIES, GrammarParameters
from parity_lib.techniques.grammar.scripts import SyntheticTest
from parity_lib.techniques.speculative.drafting import drafting_of
from parity_lib.workloads import Workload, locate_workload

if TYPE_CHECKING:
    from parity_lib.techniques.grammar.harness import Harness

Found = TypeVar("Found")
PARAMETERS = (
    "model", "candidate", "engine", "grammar", "draft", "depth", "skip", "dtype", "device", "workload", "limit",
    "max_tokens", "seed", "require", "trust_remote_code",
)  # fmt: skip
BATCH_ROWS = 12
REPEATS = 5
TIMED_TOKENS = range(5, 13)
STEP, CALL = "decode a token", "process one step's logits"
ONE_GRAMMAR = (
    "Rows with different grammars, or with none, were not checked in one batch: the function takes one grammar. "
    "Name its parameter grammars to be given a list with one for each row."
)


@dataclass(repr=False)
class Plan:
    """The distinct grammars of a run, which of them each case has, and the synthetic tests."""

    grammars: list[Grammar]
    rows: list[tuple[int, int | None]]
    trials: list[Scenario]
    synthetic_tests: list[SyntheticTest]

    @property
    def constrained(self) -> list[tuple[int, int]]:
        return [(case, grammar) for case, grammar in self.rows if grammar is not None]

    def __repr__(self) -> str:
        kinds = ", ".join(grammar.kind for grammar in self.grammars)
        cases = f"{len(self.constrained)} cases under {len(self.grammars)} grammars ({kinds})"
        return f"{cases}; {len(self.synthetic_tests)} drills"


@dataclass(repr=False)
class Watching:
    """What the candidate did, before any of it is judged."""

    plan: Plan
    side: Provenance
    engine: str
    free: dict[tuple[int, int], list[int]]
    rows: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        calls = sum(len(row.calls) for row in self.rows)
        return f"{self.side.engine} in {self.engine}: {calls:,} calls watched, in {len(self.plan.trials)} trials"


@step
def plan_trials(workload: Workload, inputs: Inputs, settings: Settings) -> Plan:
    """Read and compile each case's grammar, and script the synthetic tests."""
    require_modules("a grammar report", LIBRARIES, "grammar")
    settings = GrammarParameters.of(settings)
    if inputs.task != "causal":
        raise ParityError(f'"{settings.model}" does not generate, so a grammar does not apply to it')
    each = assign_grammars(workload, settings.grammar, locate_workload(settings.workload))
    decoded = {case: grammar for case, grammar in enumerate(each) if inputs.cases[case].decode}
    numbers = {grammar: number for number, grammar in enumerate(dict.fromkeys(filter(None, decoded.values())))}
    if not numbers:
        raise ParityError("no case is decoded under a grammar: each is free, or has decode set to false")
    rows = [(case, numbers[grammar] if grammar else None) for case, grammar in decoded.items()]
    first_cases = {grammar: case for case, grammar in reversed(rows)}
    owners = [first_cases[number] for number in numbers.values()]
    dropped = {trial for name in settings.skip for trial in OPTIONAL[name]}
    trials = [
        trial for trial in get_args(Scenario) if trial not in dropped and (settings.draft or trial != "speculation")
    ]
    with open_worker(TORCH, "grammar") as worker:
        checkpoint = checkpoint_of(settings, "reference")
        synthetic_tests = worker.apply(jobs.plan, checkpoint, inputs, list(numbers), owners, settings.seed)
    synthetic_tests = [
        synthetic
        for synthetic in synthetic_tests
        if synthetic.trial in trials and (len(synthetic.rows) == 1 or "batch" in trials)
    ]
    return Plan(list(numbers), rows, trials, synthetic_tests)


@dataclass(frozen=True)
class _Remote:
    worker: Worker

    def __call__(self, job: "Callable[[Harness], Found]") -> Found:
        return self.worker.apply(jobs.on_harness, job)


@contextmanager
def _open_harness(
    settings: GrammarParameters, inputs: Inputs, grammars: list[Grammar]
) -> Iterator[tuple[_Remote, Provenance, str]]:
    """Load the candidate. Gives its harness, its description and its library."""
    candidate = parse_engine(settings.candidate)
    chosen = None if settings.engine == "auto" else parse_engine(settings.engine)
    if any(spec and spec.kind in ("recording", "laya") for spec in (candidate, chosen)):
        raise ParityError("a grammar is checked on a live language model: torch, mlx or file.py:function")
    with open_worker(
        candidate if chosen is None or candidate.kind == "function" else chosen, "candidate", settings.timeout
    ) as worker:
        framework = worker.apply(jobs.engine_for, candidate) if candidate.kind == "function" else None
        if framework is None and chosen not in (None, candidate):
            raise ParityError(f'"{candidate.name}" loads the model itself, so engine does not apply; drop it')
        maker = None if framework is None else candidate
        engine: EngineSpec = candidate if framework is None else chosen or parse_engine(framework)
        request = Load(engine, checkpoint_of(settings, "candidate"), settings.dtype, settings.device)
        loaded = worker.load(request, inputs)
        library = worker.apply(jobs.start, request, inputs, grammars, maker)
        side = describe_side(request, loaded)
        side.engine = maker.name if maker else "parity's GrammarProcessor"
        side.environment = side.environment | {"xgrammar": metadata.version("xgrammar")}
        side.fingerprints["grammars"] = fingerprint_value([grammar.model_dump() for grammar in grammars])
        if maker and (source := worker.apply(lambda _runner: custom.source_file(maker))):
            side.fingerprints["function"] = fingerprint_file(source)
        shown = library if engine.name in ("torch", "mlx") else f"{library} ({engine.name})"
        yield _Remote(worker), side, shown


@step
def watch_processor(plan: Plan, inputs: Inputs, settings: Settings) -> Watching:
    """Decode each case freely and under the processor, and then give the processor its synthetic tests."""
    settings = GrammarParameters.of(settings)
    sampling = Sampling(settings.max_tokens, stop_ids=tuple(inputs.stop_ids), depth=settings.depth)
    with _open_harness(settings, inputs, plan.grammars) as (harness, side, engine):
        watching = Watching(plan, side, engine, {})
        for row in track(plan.constrained, "decoding, under the grammar and freely"):
            watching.rows += harness(lambda it: it.decode("alone", [row], sampling))
            watching.free[row] = harness(lambda it: it.free(row[0], sampling))
        if "batch" in plan.trials:
            mixes = harness(lambda it: it.mixes_rows())
            watching.notes += [] if mixes else [ONE_GRAMMAR]
            for batch in track(_batches(plan, mixes), "decoding in batches"):
                watching.rows += harness(lambda it: it.decode("batch", batch, sampling))
        if "speculation" in plan.trials and (drafting := drafting_of(settings)):
            harness(lambda it: it.load_drafter(drafting))
            if drafting.checkpoint:
                side.fingerprints["draft"] = drafting.checkpoint.fingerprint()
            for row in track(plan.constrained, "speculating"):
                watching.rows += harness(lambda it: it.speculate(row, drafting.kind, sampling))
        for number, synthetic in enumerate(track(plan.synthetic_tests, "drilling")):
            seed = settings.seed + number
            watching.rows += harness(lambda it: it.synthetic(synthetic, seed))
    return watching


def _batches(plan: Plan, mixes: bool) -> list[list[tuple[int, int | None]]]:
    """One case comes once more: as a free row if there is none, or so that a grammar has two rows."""
    rows, (case, grammar) = list(plan.rows), plan.constrained[0]
    if mixes and len(rows) == len(plan.constrained):
        rows.insert(1, (case, None))
    elif not mixes and len(plan.grammars) == len(plan.constrained):
        rows.insert(0, (case, grammar))
    if not mixes:
        rows.sort(key=lambda row: (row[1] is None, row[1]))
    return [rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS)]


@step
def replay_calls(watching: Watching, inputs: Inputs, settings: Settings) -> Evidence:
    """In a process that no user's code has run in."""
    plan, side = watching.plan, watching.side
    with open_worker(TORCH, "reference") as worker:
        arguments = (checkpoint_of(settings, "reference"), inputs, plan.grammars, watching.free, watching.rows)
        free, tracks = worker.apply(jobs.replay, *arguments)
    for failure in filter(None, (each.failure for each in tracks)):
        failure.message = publishable(failure.message)
    shared = {name: digest for name, digest in side.fingerprints.items() if name not in ("function", "draft")}
    public = dict(settings) | settings.public()
    evidence = Evidence(
        parameters={name: public[name] for name in PARAMETERS},
        reference=side.model_copy(update={"engine": "a fresh xgrammar matcher", "fingerprints": shared}),
        candidate=side,
        inputs=inputs,
        notes=watching.notes,
    )
    return MASKS.put(
        evidence, Masks(engine=watching.engine, grammars=plan.grammars, free=free, tracks=tracks, planned=plan.trials)
    )


@step
def time_processor(evidence: Evidence, settings: Settings) -> list[Timing]:
    """Free and constrained decoding take turns after a warm-up, on the case where both outputs are longest."""
    masks = MASKS.of(evidence)
    assert masks is not None
    lengths = [min(len(free.tokens), len(own.steps)) for free, own in zip(masks.free, masks.of("alone"), strict=True)]
    longest, length = masks.of("alone")[lengths.index(max(lengths))], min(max(lengths), TIMED_TOKENS[-1])
    if length not in TIMED_TOKENS:
        return []
    row, sampling = (longest.case, longest.grammar), Sampling(length, stop_ids=tuple(evidence.inputs.stop_ids))
    tokens = longest.tokens

    def turns() -> list[Timing]:
        with _open_harness(GrammarParameters.of(settings), evidence.inputs, masks.grammars) as (harness, _, _):

            def step_seconds(constrained: bool, _turn: int) -> float:
                return harness(lambda it: it.step_seconds(row, sampling, constrained))

            def call_seconds(constrained: bool, _turn: int) -> float:
                return harness(lambda it: it.call_seconds(row, tokens, constrained))

            works = {STEP: step_seconds, CALL: call_seconds}
            found = {
                work: take_turns([partial(job, False), partial(job, True)], REPEATS) for work, job in works.items()
            }
        return [Timing(work=work, stock=free, candidate=held) for work, (free, held) in found.items()]

    return timed(evidence, settings, turns)
