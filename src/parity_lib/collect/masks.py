"""The steps of a grammar report: plan the drills, watch the processor, replay its calls, and time it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module, metadata
from typing import Any, get_args

from parity_lib.collect.prepare import checkpoint_of, drafting_of
from parity_lib.collect.provenance import describe_side
from parity_lib.engines import custom
from parity_lib.engines.base import Load, Runner
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import TORCH, EngineSpec, parse_engine, require_extra
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.masks import OPTIONAL, Masks, Trial
from parity_lib.evidence.records import Evidence, Side, Timing
from parity_lib.fingerprints import fingerprint_file, fingerprint_value
from parity_lib.privacy import publishable
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings
from parity_lib.steps import step
from parity_lib.workloads import Workload, locate_workload
from parity_lib.workloads.grammars import Grammar, assign_grammars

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
    """The distinct grammars of a run, which of them each case has, and the drills."""

    grammars: list[Grammar]
    rows: list[tuple[int, int | None]]
    trials: list[Trial]
    drills: list[Any]

    @property
    def constrained(self) -> list[tuple[int, int]]:
        return [(case, grammar) for case, grammar in self.rows if grammar is not None]

    def __repr__(self) -> str:
        kinds = ", ".join(grammar.kind for grammar in self.grammars)
        return f"{len(self.constrained)} cases under {len(self.grammars)} grammars ({kinds}); {len(self.drills)} drills"


@dataclass(repr=False)
class Watching:
    """What the candidate did, before any of it is judged."""

    plan: Plan
    side: Side
    engine: str
    free: dict[tuple[int, int], list[int]]
    rows: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        calls = sum(len(row.calls) for row in self.rows)
        return f"{self.side.engine} in {self.engine}: {calls:,} calls watched, in {len(self.plan.trials)} trials"


def _job(runner: Runner, name: str, *arguments: Any) -> Any:
    """By name, so that only the session's process imports xgrammar."""
    module, _, function = name.partition(".")
    return getattr(import_module(f"parity_lib.engines.masks.{module}"), function)(runner, *arguments)


@step
def plan_trials(workload: Workload, inputs: Inputs, settings: Settings) -> Plan:
    """Read and compile each case's grammar, and script the drills."""
    require_extra("grammar")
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
    trials = [trial for trial in get_args(Trial) if trial not in dropped and (settings.draft or trial != "speculation")]
    with open_session(TORCH, "grammar") as session:
        checkpoint = checkpoint_of(settings, "reference")
        drills = session.apply(_job, "drills.plan", checkpoint, inputs, list(numbers), owners, settings.seed)
    drills = [drill for drill in drills if drill.trial in trials and (len(drill.rows) == 1 or "batch" in trials)]
    return Plan(list(numbers), rows, trials, drills)


@contextmanager
def _bench(settings: Settings, inputs: Inputs, grammars: list[Grammar]) -> Iterator[tuple[Any, Side, str]]:
    """Load the candidate. Gives a function that calls the methods of its `Bench`, its description and its library."""
    candidate = parse_engine(settings.candidate)
    chosen = None if settings.engine == "auto" else parse_engine(settings.engine)
    if any(spec and spec.kind in ("recording", "laya") for spec in (candidate, chosen)):
        raise ParityError("a grammar is checked on a live language model: torch, mlx or file.py:function")
    with open_session(
        candidate if chosen is None or candidate.kind == "function" else chosen, "candidate", settings.timeout
    ) as session:
        framework = session.apply(_job, "bench.engine_for", candidate) if candidate.kind == "function" else None
        if framework is None and chosen not in (None, candidate):
            raise ParityError(f'"{candidate.name}" loads the model itself, so engine does not apply; drop it')
        maker = None if framework is None else candidate
        engine: EngineSpec = candidate if framework is None else chosen or parse_engine(framework)
        request = Load(engine, checkpoint_of(settings, "candidate"), settings.dtype, settings.device)
        loaded = session.load(request, inputs)
        library = session.apply(_job, "bench.start", request, inputs, grammars, maker)
        side = describe_side(engine, request.checkpoint, loaded)
        side.engine = maker.name if maker else "parity's GrammarProcessor"
        side.environment = side.environment | {"xgrammar": metadata.version("xgrammar")}
        side.fingerprints["grammars"] = fingerprint_value([grammar.model_dump() for grammar in grammars])
        if maker and (source := session.apply(lambda _runner: custom.source_file(maker))):
            side.fingerprints["function"] = fingerprint_file(source)
        shown = library if engine.name in ("torch", "mlx") else f"{library} ({engine.name})"
        yield partial(session.apply, _job, "bench.call"), side, shown


@step
def watch_processor(plan: Plan, inputs: Inputs, settings: Settings) -> Watching:
    """Decode each case freely and under the processor, and then drill the processor."""
    sampling = Sampling(settings.max_tokens, stop_ids=tuple(inputs.stop_ids), depth=settings.depth)
    with _bench(settings, inputs, plan.grammars) as (bench, side, engine):
        watching = Watching(plan, side, engine, {})
        for row in track(plan.constrained, "decoding, under the grammar and freely"):
            watching.rows += bench("decode", "alone", [row], sampling)
            watching.free[row] = bench("free", row[0], sampling)
        if "batch" in plan.trials:
            mixes = bench("mixes_rows")
            watching.notes += [] if mixes else [ONE_GRAMMAR]
            for batch in track(_batches(plan, mixes), "decoding in batches"):
                watching.rows += bench("decode", "batch", batch, sampling)
        if "speculation" in plan.trials and (drafting := drafting_of(settings)):
            bench("load_drafter", drafting)
            if drafting.checkpoint:
                side.fingerprints["draft"] = drafting.checkpoint.fingerprint()
            for row in track(plan.constrained, "speculating"):
                watching.rows += bench("speculate", row, drafting.kind, sampling)
        for number, drill in enumerate(track(plan.drills, "drilling")):
            watching.rows += bench("drill", drill, settings.seed + number)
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
    with open_session(TORCH, "reference") as session:
        arguments = (checkpoint_of(settings, "reference"), inputs, plan.grammars, watching.free, watching.rows)
        free, tracks = session.apply(_job, "replay.replay", *arguments)
    for failure in filter(None, (each.failure for each in tracks)):
        failure.message = publishable(failure.message)
    shared = {name: digest for name, digest in side.fingerprints.items() if name not in ("function", "draft")}
    public = dict(settings) | settings.public()
    return Evidence(
        parameters={name: public[name] for name in PARAMETERS},
        reference=side.model_copy(update={"engine": "a fresh xgrammar matcher", "fingerprints": shared}),
        candidate=side,
        inputs=inputs,
        mismatches=None,
        rungs=[],
        words={},
        notes=watching.notes,
        masks=Masks(engine=watching.engine, grammars=plan.grammars, free=free, tracks=tracks, planned=plan.trials),
    )


@step
def time_processor(evidence: Evidence, settings: Settings) -> list[Timing]:
    """Free and constrained decoding take turns after a warm-up, on the case where both outputs are longest."""
    masks = evidence.masks
    assert masks is not None
    lengths = [min(len(free.tokens), len(own.steps)) for free, own in zip(masks.free, masks.of("alone"), strict=True)]
    longest, length = masks.of("alone")[lengths.index(max(lengths))], min(max(lengths), TIMED_TOKENS[-1])
    if length not in TIMED_TOKENS:
        return []
    row, sampling = (longest.case, longest.grammar), Sampling(length, stop_ids=tuple(evidence.inputs.stop_ids))
    jobs = {STEP: ("step_seconds", row, sampling), CALL: ("call_seconds", row, longest.tokens)}
    timings = [Timing(work=work, stock=[], candidate=[]) for work in jobs]
    try:
        with _bench(settings, evidence.inputs, masks.grammars) as (bench, _, _):
            for repeat in track(range(1 + REPEATS), "timing"):
                for timing in timings:
                    for constrained in (repeat % 2 == 0, repeat % 2 == 1):
                        seconds = bench(*jobs[timing.work], constrained)
                        (timing.candidate if constrained else timing.stock).extend([seconds] if repeat else [])
    except ParityError as error:
        evidence.notes.append(f"Latency could not be measured ({publishable(error)}).")
        return []
    return timings
