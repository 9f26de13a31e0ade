"""The steps of a checkpoint's proof: read its files, run it beside the source, and run it again."""

import os
from dataclasses import replace
from typing import Any

from parity_lib.checks.conversion import tensors_that
from parity_lib.checks.judge import judge
from parity_lib.collect.cache import Scratch
from parity_lib.collect.measure import measure
from parity_lib.collect.passes import batches, decode_all, greedy, score_all
from parity_lib.collect.prepare import drafting_of
from parity_lib.collect.record import record
from parity_lib.collect.subject import Subject
from parity_lib.engines.base import Load, Runner
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import RUNTIMES, TORCH, parse_engine
from parity_lib.engines.tensors import compare_tensors
from parity_lib.engines.unexercised import read_gguf, try_spelling, untried_settings
from parity_lib.errors import ParityError
from parity_lib.evidence.conversion import Conversion, Reload
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Block, Evidence, Recording, Section, Side
from parity_lib.fingerprints import environment, fingerprint_code, fingerprint_value
from parity_lib.privacy import public_name, publishable
from parity_lib.serving.runtimes import temporary_server
from parity_lib.steps import step
from parity_lib.workloads import Workload

ONE_BY_ONE = "the requests that were sent one at a time"


@step
def inspect_checkpoint(subject: Subject) -> Conversion:
    """Set its tensors, its tokenizer and its config beside the source's. No model is loaded."""
    tensors = compare_tensors(subject.source, subject.weights)
    conversion = Conversion(runtime=subject.runtime, build=subject.build, files=subject.pins.digests, tensors=tensors)
    with open_session(TORCH, "checkpoint") as session:
        if subject.gguf:
            conversion.spelling, conversion.settings = session.apply(read_gguf, subject.source, subject.weights)
        else:
            conversion.spelling = session.apply(try_spelling, subject.source, subject.checkpoint)
            conversion.settings = session.apply(untried_settings, subject.source, subject.checkpoint)
    return conversion


@step
def measure_checkpoint(subject: Subject, conversion: Conversion, workload: Workload, inputs: Inputs) -> Evidence:
    """Record it in its runtime, and measure that against the source."""
    try:
        recording = _record(subject, workload, inputs)
    except ParityError as error:
        if not tensors_that(conversion, subject.given.budget is not None, "fault"):
            raise
        evidence = _without_outputs(subject, inputs)
        conversion.failure = publishable(error)
    else:
        evidence = measure(recording, inputs, subject.settings)
    evidence.parameters["candidate_model"] = public_name(subject.name)
    evidence.conversion = conversion
    return evidence


def _record(subject: Subject, workload: Workload, inputs: Inputs) -> Recording:
    if subject.runtime not in RUNTIMES:
        return record(workload, inputs, subject.settings)
    given = subject.given
    options: dict[str, Any] = {"mtp": subject.mtp, "context": given.max_model_len, "tuning": subject.tuning}
    options["trust_remote_code"] = given.trust_remote_code
    with temporary_server(subject.runtime, subject.weights, given.dtype, **options) as url:
        recording = record(workload, inputs, given.model_copy(update={"candidate": url, "candidate_model": None}))
    recording.side.model = public_name(subject.name)
    recording.side.fingerprints["files"] = fingerprint_value(subject.pins.digests)
    return recording


def _without_outputs(subject: Subject, inputs: Inputs) -> Evidence:
    def side(engine: str, model: str, **fingerprints: str) -> Side:
        fingerprints["code"] = fingerprint_code()
        model, device = public_name(model), "not run"
        return Side(engine=engine, model=model, device=device, fingerprints=fingerprints, environment=environment())

    settings, source = subject.given, subject.source
    weights = fingerprint_value(subject.pins.digests) if subject.gguf else subject.checkpoint.fingerprint()
    return Evidence(
        parameters=settings.public(),
        reference=side(parse_engine(settings.reference).name, source.name, weights=source.fingerprint()),
        candidate=side(subject.runtime, subject.name, weights=weights),
        inputs=inputs,
        mismatches=None,
        rungs=[],
        words={},
        notes=[],
    )


@step
def reload_checkpoint(subject: Subject, evidence: Evidence, workload: Workload) -> Reload | None:
    """Do the work again in a process that has only the folder, and keep what each run gave.

    None for a checkpoint that is already shown to be different, or where either run failed.
    """
    if evidence.conversion is None or judge(evidence).verdict == "different":
        return None
    if evidence.server and evidence.server.failed:
        return None
    how = _relaunch if subject.runtime in RUNTIMES else _reload
    try:
        evidence.conversion.reload = how(subject, evidence, workload)
    except ParityError as error:
        evidence.notes.append(f"The second run failed ({publishable(error)}).")
    return evidence.conversion.reload


def _relaunch(subject: Subject, evidence: Evidence, workload: Workload) -> Reload:
    first, second = evidence.server, _record(subject, workload, evidence.inputs).server
    assert first is not None and second is not None
    for failed, why in second.failed.items():
        raise ParityError(f"in {failed}, {why}")
    lists = [block.listed for block in evidence.rungs[0].blocks if block.mode in ("forward", "alone", "warm")]
    tokens = sum(int(listed.told.sum()) for listed in lists if listed is not None)
    return Reload(first={ONE_BY_ONE: first.outputs}, second={ONE_BY_ONE: second.outputs}, tokens=tokens)


def _reload(subject: Subject, evidence: Evidence, _workload: Workload) -> Reload:
    settings, inputs, scratch = subject.settings, evidence.inputs, Scratch()
    engine = parse_engine(subject.runtime)
    request = Load(engine, subject.checkpoint, settings.dtype, settings.device, drafting=drafting_of(settings))
    sampling = greedy(inputs, settings.max_tokens, settings.seed, settings.depth if settings.speculates else 0)
    # Under its own name, torch would be given the process in which it has run the source.
    with open_session(replace(engine, name="reloaded"), "reload", settings.timeout) as session:
        session.apply(_hide_the_hub, str(scratch.path))
        loaded = session.load(request, inputs)
        sections = [score_all(session, inputs, scratch.path, "reloaded", keep_logits=False)]
        if loaded.generates and batches(inputs, "alone"):
            sampling = replace(sampling, order=loaded.order)
            sections.append(decode_all(session, inputs, "alone", sampling, scratch.path, "reloaded"))
    scratch.remove()
    blocks = [block for block in evidence.rungs[0].blocks if block.mode in ("forward", "alone")]
    tokens = sum(len(block.floor.kl) for block in blocks if all(item.digest for item in block.items))
    return Reload(first=_outputs(blocks, inputs), second=_outputs(sections, inputs), tokens=tokens)


def _hide_the_hub(_runner: Runner, empty: str) -> None:
    """Before transformers is imported: no download, and no model from the hub's cache."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=empty, HUGGINGFACE_HUB_CACHE=empty, TRANSFORMERS_CACHE=empty)


def _outputs(passes: list[Block] | list[Section], inputs: Inputs) -> dict[str, str]:
    doing = {"forward": "scoring", "alone": "decoding"}
    return {
        f'{doing[each.mode]} "{inputs.cases[item.case].id}"': fingerprint_value([item.digest, item.tokens])
        for each in passes
        for item in each.items
    }
