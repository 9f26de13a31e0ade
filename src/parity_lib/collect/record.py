"""Run the candidate: at the dtype that was asked for, and again in float32 if it can."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from parity_lib.collect import loaded_weights
from parity_lib.collect.cache import Scratch
from parity_lib.collect.decoding import decode_plain, decode_stops, sample, sampled_prompts
from parity_lib.collect.draws import drafter_path
from parity_lib.collect.passes import batches, decode_all, greedy, score_all, scoring_modes
from parity_lib.collect.prepare import checkpoint_of, drafting_of, recording_of
from parity_lib.collect.provenance import describe_side, spell
from parity_lib.collect.reuse import Trial
from parity_lib.engines.base import REORDERINGS, Load, Reordering, Weights
from parity_lib.engines.calls import functions_called
from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.host import open_session
from parity_lib.engines.session import Loaded, Session
from parity_lib.engines.spec import EngineSpec, parse_engine
from parity_lib.errors import EngineError, EngineLostError, ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import SCORING, Mode, Recording, Run, Section
from parity_lib.evidence.trace import Trace
from parity_lib.precision import PRECISIONS, Precision, coarsest
from parity_lib.privacy import publishable
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import CACHING, DRAFTING, SAMPLING, Settings
from parity_lib.steps import step
from parity_lib.workloads import Workload

RECORDED = ("workload", "limit", "seed", "dtype", "max_tokens", "chat_template_kwargs", *SAMPLING, *DRAFTING, *CACHING)
COPIES_OF_LOGITS = 4
"""On disk at once, at most: the candidate's and the reference's, at two precisions."""


@dataclass
class Leftovers:
    """What only a fresh recording has: its whole logits and its weights, by the dtype that was asked for."""

    scratch: Scratch
    weights: dict[Precision, Weights] = field(default_factory=dict)

    def folder(self, asked: Precision) -> Path:
        return self.scratch.path / asked


@step
def record(workload: Workload, inputs: Inputs, settings: Settings, portable: bool = False) -> Recording:
    """What the candidate does with each case. A `portable` recording is for saving, and keeps no whole logits."""
    if recorded := recording_of(settings, "candidate"):
        return recorded
    if parse_engine(settings.candidate).kind == "server":
        from parity_lib.collect.served import record_server

        return record_server(workload, inputs, settings, portable)
    engine, checkpoint = parse_engine(settings.candidate), checkpoint_of(settings, "candidate")
    if engine.kind == "runtime":
        raise ParityError(
            f"{engine.name} is a server: give its URL as candidate, or let `parity run checkpoint` launch it"
        )
    recorder = _Recorder(engine, checkpoint, inputs, settings, portable)
    with recorder.open(settings.dtype) as (session, loaded):
        if not (loaded.scores or (loaded.generates and batches(inputs, "alone"))):
            raise ParityError("candidate: it has no logits(ids), and this model and workload give nothing to generate")
        own = session.own_tokens(workload, checkpoint if settings.candidate_model else None, settings.seed)
        unloaded = recorder.holds_the_original(session)
        runs = [recorder.run(session, loaded, settings.dtype)]
    unloaded = unloaded or recorder.needs_no_weights(loaded, runs[0])
    if settings.require != "identical":
        runs = recorder.climb(runs[0], loaded)
    floors = [recorder.reordered(kind) for kind in REORDERINGS if portable and engine == checkpoint.stock_engine]
    recording = Recording(
        side=describe_side(engine, checkpoint, loaded, recorder.drafting).model_copy(update={"unloaded": unloaded}),
        parameters=recorded_parameters(settings, workload),
        workload=workload,
        inputs=inputs,
        own=own,
        runs=runs,
        reorderings=[floor["forward"] for floor in floors],
        action_reorderings=[floor["action"] for floor in floors if "action" in floor],
        notes=list(dict.fromkeys([*loaded.notes, *recorder.notes])),
    )
    sections = [section for run in runs for section in run.sections]
    items, traces = [item for section in sections for item in section.items], [section.trace for section in sections]
    recording.words = spell(
        checkpoint if checkpoint.has_tokenizer else checkpoint_of(settings, "reference"), inputs, items, traces
    )
    recording._scratch = None if portable else recorder.leftovers
    return recording


def recorded_parameters(settings: Settings, workload: Workload) -> dict[str, Any]:
    return {name: settings.public()[name] for name in RECORDED} | {"workload": workload.name}


class _Recorder:
    def __init__(self, engine: EngineSpec, checkpoint: Checkpoint, inputs: Inputs, settings: Settings, portable: bool):
        self.engine, self.checkpoint, self.inputs, self.settings = engine, checkpoint, inputs, settings
        self.portable, self.drafting = portable, drafting_of(settings)
        self.may_ignore_checkpoint = engine.kind == "function" and settings.candidate_model is not None
        self.notes: list[str] = []
        self.trial: Trial | None = None
        self.fatal: set[Mode] = set()
        """The passes in which its process died or hung, which are not tried again."""
        self.called: dict[Precision, set[str] | None] = {}
        rows = sum(1 if inputs.classes else len(case.ids) - case.start for case in inputs.cases) * (not portable)
        passes = 8 if settings.caching else 3 if settings.speculates else 2
        rows += sum(passes * (case.max_tokens or settings.max_tokens) for case in inputs.cases if case.decode)
        rows += 3 * settings.samples // 2 if settings.temperature else 0  # the drafter's logits are the extra half
        self.leftovers = Leftovers(Scratch(needs=COPIES_OF_LOGITS * 4 * rows * inputs.width))

    @contextmanager
    def open(self, dtype: Precision, reordering: Reordering | None = None) -> Iterator[tuple[Session, Loaded]]:
        """A new session each time: the user's code may register or patch things that cannot be done twice."""
        request = Load(self.engine, self.checkpoint, dtype, self.settings.device, reordering, drafting=self.drafting)
        with open_session(self.engine, "candidate", self.settings.timeout) as session:
            yield session, session.load(request, self.inputs)

    def holds_the_original(self, session: Session) -> str | None:
        settings, folder = self.settings, self.leftovers.scratch.path / "tensors"
        if not self.may_ignore_checkpoint or parse_engine(settings.reference).kind == "recording":
            return None
        return loaded_weights.holds_the_original(session, self.checkpoint, checkpoint_of(settings, "reference"), folder)

    def needs_no_weights(self, loaded: Loaded, run: Run) -> str | None:
        if not self.may_ignore_checkpoint:
            return None
        settings, folder = self.settings, self.leftovers.scratch.path / "hollow"
        request = Load(self.engine, self.checkpoint, settings.dtype, settings.device)
        return loaded_weights.needs_no_weights(request, self.inputs, loaded, run, folder, settings.timeout)

    def run(self, session: Session, loaded: Loaded, asked: Precision) -> Run:
        """A pass that crashes is named, and costs none of the others. Only if all crash is there nothing to judge."""
        folder, found = self.leftovers.folder(asked), _found_precision(loaded)
        folder.mkdir()
        lossy = loaded.quantized or self.settings.budget is not None
        if lossy and not self.portable and (fingerprint := session.export_weights(folder / "weights")):
            self.leftovers.weights[asked] = Weights(folder / "weights", fingerprint=fingerprint)
        run = Run(
            asked=asked,
            # Float32 parameters and outputs do not rule out 16-bit arithmetic between them; the climb will tell.
            precision=asked if found in (None, "float32") else found,
            outputs=loaded.output_precision,
            quantized=loaded.quantized,
            sections=[],
        )
        errors: dict[Mode, EngineError] = {}
        calls, self.trial = {}, None
        for mode, make in self._passes(session, loaded, run, lossy):
            if mode in self.fatal:
                break
            try:
                before = session.kernel_calls()
                if section := make():
                    run.sections.append(section)
                    calls[mode] = session.kernel_calls() - before
            except EngineError as error:
                errors[mode] = error
                if isinstance(error, EngineLostError):
                    self.fatal.add(mode)
                    break
        if errors and not (run.sections or self.trial):
            raise next(iter(errors.values()))
        crashes = {mode: publishable(error) for mode, error in errors.items()}
        if asked == self.settings.dtype:
            run.crashes = crashes
        else:  # many kernels have no float32
            for mode, why in crashes.items():
                what = "The forward pass" if mode in SCORING else "Decoding"
                self.notes.append(f"{what} could not be checked in full in float32 ({why}).")
        with suppress(EngineLostError):
            run.kernels = session.kernel_use(calls)
            self._watch_calls(session, run)
        if trial := self.trial:
            session.unload()
            trial.finish(run, self.open(asked))
        return run

    def _watch_calls(self, session: Session, run: Run) -> None:
        """A built-in engine has the same modules at every precision. The user's function may not."""
        settings, inputs = self.settings, self.inputs
        if self.engine.kind != "function" or settings.dtype == "float32" or settings.caching:
            return
        decoded = [batches(inputs, mode)[0] for mode in ("alone", "batch") if run.section(mode)]
        prompts = [[inputs.cases[case].ids for case in batch] for batch in decoded]
        with suppress(EngineError):
            span = inputs.span(0) if run.section("forward") else None
            self.called[run.asked] = session.apply(functions_called, span, prompts)

    def _passes(
        self, session: Session, loaded: Loaded, run: Run, lossy: bool
    ) -> Iterator[tuple[Mode, Callable[[], Section | None]]]:
        """Each is made before the next is chosen."""
        settings, inputs, loops, asked = self.settings, self.inputs, loaded.speculation, run.asked
        folder, label = self.leftovers.folder(asked), f"candidate in {asked}"
        # Where parity drives the speculation, each step shows its logits, and a forward pass would add little.
        steps_suffice = settings.speculative and loops is not None and not lossy
        steps_suffice |= settings.caching and self.engine.kind != "function" and not lossy
        decodes = loaded.generates and bool(batches(inputs, "alone"))
        for mode in scoring_modes(inputs) if loaded.scores and not (decodes and steps_suffice) else ():
            yield mode, partial(score_all, session, inputs, folder, label, not self.portable, mode)
        if not decodes:
            return
        sampling = greedy(inputs, settings.max_tokens, settings.seed, settings.depth if settings.speculates else 0)
        sampling = replace(sampling, order=loaded.order)
        if settings.caching:
            yield "warm", partial(self._serve, session, loaded, asked)
        else:
            yield "alone", partial(decode_all, session, inputs, "alone", sampling, folder, label)
            if batches(inputs, "batch") and (loops is None or loops.batch):
                yield "batch", partial(decode_all, session, inputs, "batch", sampling, folder, label)
            if alone := run.section("alone"):
                if settings.speculates:
                    yield "plain", partial(decode_plain, session, inputs, alone, sampling, folder, label)
                yield "stop", partial(decode_stops, session, inputs, alone, sampling, folder, label)
        if settings.temperature:
            top_k = settings.top_k if settings.top_k < inputs.width else 0
            sampling = replace(
                sampling,
                max_tokens=max(case.max_tokens or settings.max_tokens for case in inputs.cases),
                temperature=settings.temperature,
                top_k=top_k,
                top_p=settings.top_p,
                seed=len(PRECISIONS) * settings.seed + PRECISIONS.index(asked),
            )
            yield "sampled", partial(self._sample, session, loaded, sampling, asked, label)

    def _serve(self, session: Session, loaded: Loaded, asked: Precision) -> None:
        request = Load(self.engine, self.checkpoint, asked, self.settings.device)
        trial = Trial(request, self.inputs, self.settings, self.leftovers.folder(asked), self.notes)
        trial.serve(session, loaded)
        self.trial = trial

    def _sample(
        self, session: Session, loaded: Loaded, sampling: Sampling, asked: Precision, label: str
    ) -> Section | None:
        """A failure here must not cost what greedy decoding showed. The check of sampling is then inconclusive."""
        # Batches that go through another loop than single prompts would dilute the sample of the engine's own.
        batched = loaded.speculation is None or loaded.speculation.batch == loaded.speculation.alone
        # A built-in engine is sure to sample again in float32, where the tests are sharper and its logic is judged.
        climbs = self.engine.kind != "function" and asked != "float32" and self.settings.require != "identical"
        total, folder = math.ceil(self.settings.samples / (2 if climbs else 1)), self.leftovers.folder(asked)
        try:
            section = sample(
                session, sampled_prompts(self.inputs, self.settings.cross), sampling, total, batched, folder, label
            )
        except EngineLostError:
            raise
        except EngineError as error:
            self.notes.append(f"The candidate could not sample ({publishable(error)}).")
            return None
        if not sampling.top_k and sampling.top_p == 1:
            self.notes.append("The sampler's filters and their order were not checked: set top_k and top_p.")
        try:
            if loaded.shows_drafter and not self.portable:
                for item in track(section.items, f"{label}: the drafter"):
                    session.score_drafter(item.span(self.inputs), drafter_path(folder, item.key))
        except EngineError as error:
            self.notes.append(f"The drafter could not score the sample ({publishable(error)}).")
        return section

    def climb(self, first: Run, loaded: Loaded) -> list[Run]:
        """Add a float32 run to a 16-bit one, or find that the first run was the float32 one."""
        if first.asked == "float32":
            return [first]
        if loaded.takes_dtype:
            second = self._run_in_float32()
            if second is None:
                return [first]
            if not _same_numbers(first, second):
                narrow, wide = self.called.get(first.asked), self.called.get("float32")
                second.not_run = sorted(narrow - wide) if narrow and wide else []
                return [first, second]
            self.notes.append(f"The candidate ignores dtype: its outputs are the same in {first.asked} and float32.")
        if _found_precision(loaded) != "float32" and (_found_precision(loaded) or not _shows_numbers(first)):
            return [first]
        as_float32 = first.model_copy(update={"precision": "float32", "presumed": loaded.parameter_precision is None})
        return [first, as_float32] if as_float32.presumed else [as_float32]

    def _run_in_float32(self) -> Run | None:
        try:
            with self.open("float32") as (session, loaded):
                found = _found_precision(loaded)
                if found in (None, "float32"):
                    self.notes += loaded.notes
                    return self.run(session, loaded, "float32")
                self.notes.append(f"Asked for float32, the candidate still ran in {found}.")
        except EngineError as error:
            self.notes.append(f"The candidate could not run in float32 ({publishable(error)}).")
        return None

    def reordered(self, reordering: Reordering) -> dict[Mode, Trace]:
        folder = self.leftovers.scratch.path / reordering
        folder.mkdir()
        with self.open("float32", reordering) as (session, _):
            label, modes = f"floor ({reordering})", scoring_modes(self.inputs)
            sections = [score_all(session, self.inputs, folder, label, keep_logits=False, mode=mode) for mode in modes]
        return {section.mode: section.trace for section in sections if section.trace is not None}


def _shows_numbers(run: Run) -> bool:
    return any(item.digest or item.logprobs for section in run.sections for item in section.items)


def _same_numbers(first: Run, second: Run) -> bool:
    """Equal tokens alone say nothing: two precisions often choose the same ones."""
    pairs = [(one, other) for one in first.sections if one.mode != "sampled" and (other := second.section(one.mode))]
    return _shows_numbers(first) and all(one.items == other.items for one, other in pairs)


def _found_precision(loaded: Loaded) -> Precision | None:
    """A mixed path counts at its coarsest."""
    return coarsest({precision for precision in (loaded.parameter_precision, loaded.output_precision) if precision})
