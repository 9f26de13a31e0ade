"""Settle the cases of a run, and their token ids."""

import importlib.util
import json

from parity_lib.collect.lengths import lengthen, with_crossing
from parity_lib.engines.base import Drafting
from parity_lib.engines.checkpoint import Checkpoint, find_checkpoint
from parity_lib.engines.drafting import require_one_tokenizer
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import MODULES, TORCH, parse_engine, require_extra
from parity_lib.errors import ParityError, suggest
from parity_lib.evidence.inputs import Departures, Inputs
from parity_lib.evidence.receipt_files import load_receipts
from parity_lib.evidence.records import Recording
from parity_lib.evidence.storage import load_recording
from parity_lib.settings import DRAFTS, Settings
from parity_lib.steps import step
from parity_lib.workloads import Workload, load_workload


def recording_of(settings: Settings, role: str) -> Recording | None:
    engine = parse_engine(getattr(settings, role))
    return load_recording(engine.source) if engine.kind == "recording" else None


def checkpoint_of(settings: Settings, role: str) -> Checkpoint:
    if role == "candidate" and settings.candidate_model:
        return find_checkpoint(settings.candidate_model, settings.trust_remote_code)
    return find_checkpoint(settings.model, settings.trust_remote_code, settings.subfolder)


def drafting_of(settings: Settings) -> Drafting | None:
    if settings.draft is None:
        return None
    how = (settings.loop, settings.adaptive, settings.draft_vocabulary)
    if settings.draft in DRAFTS:
        return Drafting("mtp" if settings.draft == "mtp" else "lookup", None, *how)
    try:
        return Drafting("model", find_checkpoint(settings.draft, settings.trust_remote_code), *how)
    except ParityError as error:
        raise ParityError(f"draft is {', '.join(DRAFTS)} or a model, and {error}") from None


@step
def choose_workload(settings: Settings) -> Workload:
    """The workload that the settings name or, if either side is a recording, the one that it ran."""
    workload = _whole_workload(settings)
    if settings.only is None:
        return workload
    if recording_of(settings, "candidate") or recording_of(settings, "reference"):
        raise ParityError('"only" cannot change what a recording ran; drop it, or name the engine that was recorded')
    known = [case.id for case in workload.cases]
    if missing := [name for name in settings.only if name not in known]:
        raise ParityError(f'{workload.name} has no case "{missing[0]}"; {suggest(missing[0], known[:50])}')
    kept = [case for case in workload.cases if case.id in settings.only]
    return workload.model_copy(update={"cases": kept, "available": len(kept)})


def _whole_workload(settings: Settings) -> Workload:
    if settings.baseline is not None:
        if not settings.caching:
            raise ParityError('"baseline" pins the receipts of a cache; set caching to true')
        load_receipts(settings.baseline)  # a damaged file is refused before any model loads
    candidate, reference = recording_of(settings, "candidate"), recording_of(settings, "reference")
    if candidate and reference and candidate.workload.fingerprint != reference.workload.fingerprint:
        raise ParityError(
            f"the recordings ran different cases ({len(candidate.workload.cases)} of {candidate.workload.name}, "
            f"{len(reference.workload.cases)} of {reference.workload.name}); use one workload, limit and seed for both"
        )
    if recorded := candidate or reference:
        used = [each.workload.chat_template_kwargs for each in (candidate, reference) if each]
        if other := [each for each in (*used, settings.chat_template_kwargs) if each not in (None, used[0])]:
            raise ParityError(
                f'a recording was made with "chat_template_kwargs" of {json.dumps(used[0])}, and cannot be judged with '
                f"{json.dumps(other[0])}; use the same for each recording and for this run"
            )
        return recorded.workload
    workload = load_workload(settings.workload, settings.limit, settings.seed)
    workload.chat_template_kwargs = settings.chat_template_kwargs or {}
    if settings.cross is None:
        return workload
    if importlib.util.find_spec("transformers") is None:
        require_extra("torch")
    return with_crossing(workload, checkpoint_of(settings, "reference"), settings)


@step
def tokenize(workload: Workload, settings: Settings) -> Inputs:
    """The reference's token ids for each case. A case that the model cannot take is refused here."""
    for engine in (parse_engine(settings.candidate), parse_engine(settings.reference)):
        if engine.kind in MODULES:
            require_extra(engine.kind)
    if reference := recording_of(settings, "reference"):
        return reference.inputs
    if importlib.util.find_spec("transformers") is None:
        require_extra("torch")
    candidate = recording_of(settings, "candidate")
    given = candidate.parameters if candidate else dict(settings)
    checkpoint = checkpoint_of(settings, "reference")
    checkpoint.require_engine(parse_engine(settings.candidate))
    drafting = None if candidate else drafting_of(settings)
    if checkpoint.task != "causal" and (settings.speculates or settings.temperature):
        raise ParityError(f'"{checkpoint.name}" does not generate, so draft and temperature do not apply; drop them')
    with open_session(TORCH, "model") as session:
        if drafting and drafting.checkpoint:
            session.apply(require_one_tokenizer, checkpoint, drafting.checkpoint)
        inputs = session.encode(workload, checkpoint, given["max_tokens"], given["seed"])
    lengthen(inputs, checkpoint, given["max_tokens"], given.get("long_tokens"), given.get("cross"))
    inputs.notes = [*workload.notes, *inputs.notes]
    inputs.has_grammars = any(case.grammar or case.regex or case.ebnf for case in workload.cases)
    # A recording may hold the real date of the day on which it was made.
    for case, recorded in zip(inputs.cases, candidate.inputs.cases if candidate else [], strict=False):
        if recorded.ids in inputs.spellings(case):
            case.ids = recorded.ids
    return inputs


def departures_of(recording: Recording, inputs: Inputs) -> Departures:
    """Those of the candidate's own tokenizer, and of the tokenizer that the recording was made with."""
    own = recording.own.departures if recording.own else Departures()
    pairs = zip(inputs.cases, recording.inputs.cases, strict=True)
    recorded = {
        ours.id: (ours.segments, theirs.segments)
        for ours, theirs in pairs
        if ours.ids == theirs.ids and ours.segments != theirs.segments
    }
    return own.model_copy(update={"segments": recorded | own.segments})
