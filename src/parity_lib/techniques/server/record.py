"""Record a server: probe it, score the cases, and decode from them cold, warm and concurrently."""

import re
from collections.abc import Sequence
from functools import partial

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_array, fingerprint_code, fingerprint_value
from parity_lib.common.precision import coarsest
from parity_lib.common.privacy import public_name
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, Provenance, Recording, Run
from parity_lib.core.evidence.top_logprobs import formats
from parity_lib.core.generation import Sampling
from parity_lib.core.passes import ALONE, BATCH
from parity_lib.core.plugins import known_passes, parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime.cache import Scratch, ScratchFiles
from parity_lib.runtime.checkpoint import TORCH, Checkpoint
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.lengths import context_length
from parity_lib.runtime.passes import Pass, in_two_stages
from parity_lib.runtime.prepare import tokenize
from parity_lib.runtime.provenance import detokenize
from parity_lib.runtime.record import recorded_parameters
from parity_lib.runtime.runner import Load
from parity_lib.runtime.scoring import Scoring
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.weights.sources import is_packed
from parity_lib.techniques.sampling.drafter import drafter_path
from parity_lib.techniques.sampling.evidence import SAMPLED
from parity_lib.techniques.server.added import AddedPasses
from parity_lib.techniques.server.caller import Caller
from parity_lib.techniques.server.client import Client
from parity_lib.techniques.server.codec import TextCodec
from parity_lib.techniques.server.detection import connect
from parity_lib.techniques.server.dialects import GREETING, Ask, Chats, Dialect, NoEndpointError
from parity_lib.techniques.server.evidence import SERVER, UNSTATED, ServerLog
from parity_lib.techniques.server.parameters import ServerParameters, ServerThresholds
from parity_lib.techniques.server.passes import Passes
from parity_lib.techniques.server.probes import probe
from parity_lib.techniques.server.tokenization import Tokenization, workload_chats
from parity_lib.techniques.server.weights import served_weights
from parity_lib.techniques.speculative.drafting import drafting_of
from parity_lib.techniques.speculative.evidence import DRAFTER
from parity_lib.workloads import Case, Workload
from parity_lib.workloads.cases import Message

VERSION = re.compile(r"v?\d{1,4}(\.\d{1,4}){1,2}(?!\.?\d)|b\d{1,6}\b")
"""Of all that a server says of itself, only a number such as 0.24.0 or b9222 is kept."""


def open_server(settings: ServerParameters) -> Dialect:
    client = Client(parse_engine(settings.candidate).source, settings.request_timeout, settings.retries)
    try:
        server = connect(client, settings.served_model, settings.model)
        server.choose_extras()  # first: without its own, llama.cpp fails on a token that is no whole character
        version = server.require_answer().version
    except NoEndpointError as error:
        server = Chats.beside(error.server)
        if (reply := server.attempt(Ask(GREETING, Sampling(max_tokens=1)))) is None:
            raise
        version = reply.version
        server.choose_extras()
    server.facts["version"] = server.facts.get("version") or version
    return server


def record_server(
    workload: Workload, inputs: Inputs, settings: ServerParameters, listed: Sequence[Pass], portable: bool
) -> Recording:
    """The usual passes are made in a server's own order, and any others after them."""
    wanted = {each.spec.id for each in listed}
    others = [each for each in listed if each.spec.id not in known_passes()]
    if ALONE.id not in wanted or any(each.run or each.spec.kind != "greedy" for each in others):
        raise ParityError(
            "a server needs parity.passes.decode() among the passes, and takes no pass that has its own run"
        )
    if inputs.task != "causal":
        raise ParityError(f'a server is checked on what it generates, and "{settings.model}" does not generate')
    checkpoint, server = checkpoint_of(settings, "reference"), open_server(settings)
    if server.facts.get("width") not in (None, inputs.vocab_size):
        raise ParityError(
            f"the vocabularies do not match: the server's model has {server.facts['width']} "
            f"tokens, and the reference {inputs.vocab_size}; set model to the one that it serves"
        )
    if isinstance(server, Chats):
        workload, inputs = _as_chats(workload, settings)
    weights = served_weights(server, settings)
    in_8_bits = is_packed(weights)
    scratch_files = ScratchFiles(Scratch(), {settings.dtype: weights} if weights else {})
    with open_worker(TORCH, "model") as worker:
        words = TextCodec(worker, checkpoint)
        caller = Caller(server, probe(server, words, inputs.stop_ids, settings.dtype == "float32"), words, inputs)
        caller.template_arguments = inputs.template_defaults | workload.chat_template_kwargs
        if isinstance(server, Chats):
            if not words.has_template:
                raise ParityError(f'the server takes only chats, and "{settings.model}" has no chat template')
            caller.chats = workload_chats(workload, inputs, caller)
        steps, spelt = Passes(caller, settings, context_length(checkpoint), wanted), Tokenization(caller)
        passes = steps.one_at_a_time()
        outputs = _fingerprint(passes)
        passes += filter(None, [steps.concurrently() if BATCH.id in wanted else None, *map(steps.other, others)])
        passes += filter(None, [steps.sampled(scratch_files) if SAMPLED.id in wanted else None])
        steps.attempt("tokenizing", partial(spelt.compare, workload, inputs))
    steps.attempt("a last request", server.require_answer)
    found, items = caller.probe, [item for output in passes for item in output.items]
    mixed = (found.disagreement or 0) > ServerThresholds().float32_disagreement
    lists = [output.listed for output in passes if output.listed]
    written, decimals = formats(lists) if lists else ("float32", None)
    precision = coarsest({settings.dtype, written, server.cache, "float16" if mixed or in_8_bits else "float32"})
    assert precision is not None
    run = Run(asked=settings.dtype, precision=precision, outputs=written, passes=passes)
    run.quantized, run.rounds_activations = weights is not None, in_8_bits
    recording = Recording(
        side=_describe(server, settings),
        parameters=recorded_parameters(settings, workload),
        workload=workload,
        inputs=inputs,
        own=spelt.own,
        runs=[run],
        notes=[*steps.remarks(), *spelt.notes],
    )
    if weights:
        recording.side.fingerprints["served"] = weights.fingerprint
    log = ServerLog(
        kind=server.kind,
        probe=found,
        exchanges=caller.exchanges,
        flaws=dict(caller.flaws),
        positions=caller.positions,
        decimals=decimals,
        counts=spelt.counts,
        trials=spelt.trials,
        refused=spelt.refused,
        hidden=sorted(words.added - set(inputs.stop_ids)) if any(item.inferred for item in items) else [],
        outputs=outputs,
        overlap=steps.overlap,
        failed=steps.failed,
    )
    SERVER.put(recording, log)
    recording.words = detokenize(checkpoint, inputs, items, [])
    if later := in_two_stages(listed, inputs, settings, at_once=False)[1]:
        recording._later = partial(_go_on, steps, later, checkpoint)
    if portable:
        recording.complete()
    else:
        _score_drafter(recording, settings, scratch_files)
        recording._scratch = scratch_files
    return recording


def _as_chats(workload: Workload, settings: Settings) -> tuple[Workload, Inputs]:
    """Each text becomes a user's turn. A template that holds the date has the server's."""

    def as_turn(case: Case) -> Case:
        turn = {
            "prompt": None,
            "length": None,
            "text_pair": None,
            "messages": [Message(role="user", content=case.text)],
        }
        return case if case.prompt is None else case.model_copy(update=turn)

    workload = workload.model_copy(update={"cases": [as_turn(case) for case in workload.cases], "as_chats": True})
    inputs = tokenize(workload, settings)
    for case in inputs.cases:
        case.ids = inputs.on_other_days.get(case.id, [case.ids])[0]
    inputs.notes.append("The server takes only chats, so each text was sent as a user's turn.")
    return workload, inputs


def _go_on(
    steps: Passes, later: list[Pass], checkpoint: Checkpoint, recording: Recording, run: Run, _brief: bool
) -> Run:
    caller, log = steps.caller, SERVER.of(recording)
    assert log is not None
    with open_worker(TORCH, "model") as worker:
        caller.words, added = TextCodec(worker, checkpoint), AddedPasses(steps)
        run.passes = list(filter(None, map(added.make, later)))
    steps.attempt("a last request", caller.server.require_answer)
    log.exchanges, log.flaws, log.positions = caller.exchanges, dict(caller.flaws), caller.positions
    log.streams, log.failed = added.streams, dict(steps.failed)
    recording.notes = list(dict.fromkeys([*recording.notes, *steps.remarks()]))
    items = [item for output in run.passes for item in output.items]
    if any(item.inferred for item in items):
        log.hidden = sorted(caller.words.added - set(recording.inputs.stop_ids))
    detokenize(checkpoint, recording.inputs, items, [])
    return run


def _fingerprint(passes: list[PassOutput]) -> str:
    numbers = [[fingerprint_array(values) for _, values in output.listed or []] for output in passes]
    return fingerprint_value([numbers, [[item.targets for item in output.items] for output in passes]])


def _describe(server: Dialect, settings: ServerParameters) -> Provenance:
    """A name that only the server gave is not kept: it may be a path, or repeat the address."""
    version = VERSION.match(str(server.facts.get("version")))
    named = server.model in (settings.served_model, settings.model)
    drafter = {DRAFTER: public_name(settings.draft)} if settings.draft else {}
    return Provenance(
        engine=server.kind,
        model=public_name(server.model) if named else UNSTATED,
        device=UNSTATED,
        fingerprints={"code": fingerprint_code()},
        environment={server.kind: version[0]} if version else {},
        details=drafter,
    )


def _score_drafter(recording: Recording, settings: Settings, scratch_files: ScratchFiles) -> None:
    """With the drafter's logits, a sample can be tested for a lean toward it."""
    drafting, output = drafting_of(settings), recording.runs[0].find("sampled")
    if output is None or drafting is None or drafting.checkpoint is None:
        return
    (folder := scratch_files.folder(settings.dtype)).mkdir()
    with open_worker(TORCH, "drafter") as worker:
        worker.load(Load(TORCH, drafting.checkpoint, "float32", settings.device), recording.inputs)
        for item in track(output.items, "the drafter"):
            worker.score([Scoring(item.span(recording.inputs), drafter_path(folder, item.key))], keep_logits=True)
