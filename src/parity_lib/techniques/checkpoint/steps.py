"""The steps of a checkpoint's proof: read its files, run it beside the source, and run it again."""

import os
from dataclasses import replace
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import environment, fingerprint_code, fingerprint_value
from parity_lib.common.privacy import public_name, publishable
from parity_lib.common.steps import step
from parity_lib.core.checks.judge import judge
from parity_lib.core.checks.result import Result
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, PassComparison, PassOutput, Provenance, Recording
from parity_lib.core.passes import ALONE, FORWARD
from parity_lib.core.plugins import parse_engine
from parity_lib.runtime.cache import Scratch
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.measure import measure
from parity_lib.runtime.outputs import batches, decodable, decode_all, score_all
from parity_lib.runtime.record import record
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.technique import candidate_load, greedy_sampling
from parity_lib.runtime.weights.compare import compare_tensors
from parity_lib.serving.files import MANIFEST, PROOFS
from parity_lib.serving.runtimes import temporary_server
from parity_lib.techniques.checkpoint.checks import tensors_that
from parity_lib.techniques.checkpoint.evidence import CONVERSION, Conversion, Reload
from parity_lib.techniques.checkpoint.proving import grant, withdraw
from parity_lib.techniques.checkpoint.subject import Subject
from parity_lib.techniques.checkpoint.untried import read_gguf, try_spelling, untried_settings
from parity_lib.techniques.prefix_cache.evidence import WARM
from parity_lib.techniques.server.evidence import LAUNCHED, SERVER
from parity_lib.techniques.server.parameters import RUNTIMES
from parity_lib.workloads import Workload

ONE_BY_ONE = "the requests that were sent one at a time"


@step
def inspect_checkpoint(subject: Subject) -> Conversion:
    """Set its tensors, its tokenizer and its config beside the source's. No model is loaded."""
    tensors = compare_tensors(subject.source, subject.weights)
    conversion = Conversion(runtime=subject.runtime, build=subject.build, files=subject.pins.digests, tensors=tensors)
    with open_worker(TORCH, "checkpoint") as worker:
        if subject.gguf:
            conversion.spelling, conversion.settings = worker.apply(read_gguf, subject.source, subject.weights)
        else:
            conversion.spelling = worker.apply(try_spelling, subject.source, subject.checkpoint)
            conversion.settings = worker.apply(untried_settings, subject.source, subject.checkpoint)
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
    CONVERSION.put(evidence, conversion)
    return evidence


def _record(subject: Subject, workload: Workload, inputs: Inputs, added: bool = True) -> Recording:
    """A server makes its `added` passes at once, since it is stopped before anything is judged."""
    if subject.runtime not in RUNTIMES:
        return record(workload, inputs, subject.settings)
    given = subject.given
    options: dict[str, Any] = {"mtp": subject.mtp, "context": given.max_model_len, "tuning": subject.tuning}
    options |= {"trust_remote_code": given.trust_remote_code, "options": given.launch_options or {}}
    with temporary_server(subject.runtime, subject.weights, given.dtype, **options) as url:
        served = {"candidate": url, "candidate_model": str(subject.weights) if subject.gguf else None}
        recording = record(workload, inputs, given.model_copy(update=served))
        if added:
            recording.complete()
    recording.side.model = public_name(subject.name)
    recording.side.fingerprints[LAUNCHED] = fingerprint_value(subject.pins.digests)
    return recording


def _without_outputs(subject: Subject, inputs: Inputs) -> Evidence:
    def side(engine: str, model: str, **fingerprints: str) -> Provenance:
        fingerprints["code"] = fingerprint_code()
        model, device = public_name(model), "not run"
        return Provenance(
            engine=engine, model=model, device=device, fingerprints=fingerprints, environment=environment()
        )

    settings, source = subject.given, subject.source
    weights = fingerprint_value(subject.pins.digests) if subject.gguf else subject.checkpoint.fingerprint()
    return Evidence(
        parameters=settings.public(),
        reference=side(parse_engine(settings.reference).name, source.name, weights=source.fingerprint()),
        candidate=side(subject.runtime, subject.name, weights=weights),
        inputs=inputs,
    )


@step
def reload_checkpoint(subject: Subject, evidence: Evidence, workload: Workload) -> Reload | None:
    """Do the work again in a process that has only the folder, and keep what each run gave.

    None for a checkpoint that is already shown to be different, or where either run failed.
    """
    conversion, log = CONVERSION.of(evidence), SERVER.of(evidence)
    if conversion is None or (log and log.failed) or judge(evidence).verdict == "different":
        return None
    how = _relaunch if subject.runtime in RUNTIMES else _reload
    try:
        conversion.reload = how(subject, evidence, workload)
    except ParityError as error:
        evidence.notes.append(f"The second run failed ({publishable(error)}).")
    return conversion.reload


def _relaunch(subject: Subject, evidence: Evidence, workload: Workload) -> Reload:
    first, second = SERVER.of(evidence), SERVER.of(_record(subject, workload, evidence.inputs, added=False))
    assert first is not None and second is not None
    for failed, why in second.failed.items():
        raise ParityError(f"in {failed}, {why}")
    lists = [
        pass_.listed for pass_ in evidence.comparisons[0].passes if pass_.pass_id in (FORWARD.id, ALONE.id, WARM.id)
    ]
    tokens = sum(int(listed.has_logprobs.sum()) for listed in lists if listed is not None)
    return Reload(first={ONE_BY_ONE: first.outputs}, second={ONE_BY_ONE: second.outputs}, tokens=tokens)


def _reload(subject: Subject, evidence: Evidence, _workload: Workload) -> Reload:
    settings, inputs, scratch = subject.settings, evidence.inputs, Scratch()
    engine = parse_engine(subject.runtime)
    request, sampling = candidate_load(settings, settings.dtype), greedy_sampling(inputs, settings)
    # Under its own name, torch would be given the process in which it has run the source.
    with open_worker(replace(engine, name="reloaded"), "reload", settings.timeout) as worker:
        worker.apply(_hide_the_hub, str(scratch.path))
        loaded = worker.load(request, inputs)
        passes = [score_all(worker, inputs, FORWARD, scratch.path, "reloaded", keep_logits=False)]
        if loaded.generates and batches(inputs, 1):
            sampling = replace(sampling, order=loaded.order)
            passes.append(decode_all(worker, inputs, ALONE, decodable(inputs), sampling, scratch.path, "reloaded"))
    scratch.remove()
    first = [pass_ for pass_ in evidence.comparisons[0].passes if pass_.pass_id in ("forward", "alone")]
    tokens = sum(len(pass_.floor.kl) for pass_ in first if all(item.digest for item in pass_.items))
    return Reload(first=_outputs(first, inputs), second=_outputs(passes, inputs), tokens=tokens)


def _hide_the_hub(_runner: Runner, empty: str) -> None:
    """Before transformers is imported: no download, and no model from the hub's cache."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=empty, HUGGINGFACE_HUB_CACHE=empty, TRANSFORMERS_CACHE=empty)


def _outputs(passes: list[PassComparison] | list[PassOutput], inputs: Inputs) -> dict[str, str]:
    doing = {"forward": "scoring", "alone": "decoding"}
    return {
        f'{doing[each.pass_id]} "{inputs.case(item.case).id}"': fingerprint_value([item.digest, item.tokens])
        for each in passes
        for item in each.items
    }


@step
def settle_proof(subject: Subject, result: Result) -> str:
    """On a pass, write the manifest and the proof. Otherwise take back any earlier proof of the same thing."""
    what = f"{subject.runtime} in {subject.given.dtype}{' with MTP on' if subject.mtp else ''}"
    name, given = public_name(subject.name), subject.given
    if result.verdict == "inconclusive" and (given.limit or given.only):
        return (
            f"The verdict is inconclusive on a part of the workload, so no proof was written for {name} or taken back."
        )
    if not result.passed:
        withdraw(subject.pins.folder, subject.runtime, given.dtype, subject.mtp)
        return f"The verdict is {result.verdict}, so {name} has no proof for {what}."
    lost = grant(subject.pins, result, subject.tuning, subject.gguf, "longrope" in str(subject.source.config))
    replaced = f" That replaces its proof for {lost.runtime} in {lost.precision}." if lost else ""
    return f"{name} is proven for {what}, by {MANIFEST} and {PROOFS[subject.mtp]}.{replaced}"
