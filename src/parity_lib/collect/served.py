"""Record a server: probe it, score the cases, and decode from them cold, warm and concurrently."""

import re
from functools import partial

from parity_lib.collect.cache import Scratch
from parity_lib.collect.draws import drafter_path
from parity_lib.collect.lengths import context_length
from parity_lib.collect.prepare import checkpoint_of, drafting_of
from parity_lib.collect.provenance import spell
from parity_lib.collect.record import Leftovers, recorded_parameters
from parity_lib.collect.served_inputs import Tokenization
from parity_lib.collect.served_passes import Passes
from parity_lib.engines.base import Load
from parity_lib.engines.host import open_session
from parity_lib.engines.servers.caller import Caller
from parity_lib.engines.servers.client import Client
from parity_lib.engines.servers.detection import connect
from parity_lib.engines.servers.dialects import Dialect
from parity_lib.engines.servers.probes import probe
from parity_lib.engines.servers.words import Words
from parity_lib.engines.spec import TORCH, parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.listed import formats
from parity_lib.evidence.records import Recording, Run, Section, Side
from parity_lib.evidence.served import UNSTATED, Served
from parity_lib.fingerprints import fingerprint_array, fingerprint_code, fingerprint_value
from parity_lib.precision import coarsest
from parity_lib.privacy import public_name
from parity_lib.progress import track
from parity_lib.settings import Settings
from parity_lib.thresholds import Thresholds
from parity_lib.workloads import Workload

VERSION = re.compile(r"v?\d{1,4}(\.\d{1,4}){1,2}(?!\.?\d)|b\d{1,6}\b")
"""Of all that a server says of itself, only a number such as 0.24.0 or b9222 is kept."""


def open_server(settings: Settings) -> Dialect:
    client = Client(parse_engine(settings.candidate).source, settings.request_timeout, settings.retries)
    server = connect(client, settings.served_model, settings.model)
    server.facts["version"] = server.facts.get("version") or server.require_answer().version
    server.choose_extras()
    return server


def record_server(workload: Workload, inputs: Inputs, settings: Settings, portable: bool) -> Recording:
    if inputs.task != "causal":
        raise ParityError(f'a server is checked on what it generates, and "{settings.model}" does not generate')
    checkpoint, server = checkpoint_of(settings, "reference"), open_server(settings)
    if server.facts.get("width") not in (None, inputs.width):
        raise ParityError(
            f"the vocabularies do not match: the server's model has {server.facts['width']} "
            f"tokens, and the reference {inputs.width}; set model to the one that it serves"
        )
    leftovers = Leftovers(Scratch())
    with open_session(TORCH, "model") as session:
        words = Words(session, checkpoint)
        caller = Caller(server, probe(server, words, inputs.stop_ids, settings.dtype == "float32"), words, inputs)
        passes, spelt = Passes(caller, settings, context_length(checkpoint)), Tokenization(caller)
        sections = passes.one_at_a_time()
        outputs = _fingerprint(sections)
        sections += filter(None, [passes.concurrently(), passes.sampled(leftovers)])
        passes.attempt("tokenizing", partial(spelt.compare, workload, inputs))
    passes.attempt("a last request", server.require_answer)
    found, items = caller.probe, [item for section in sections for item in section.items]
    mixed = (found.disagreement or 0) > Thresholds().float32_disagreement
    lists = [section.listed for section in sections if section.listed]
    written, decimals = formats(lists) if lists else ("float32", None)
    precision = coarsest({settings.dtype, written, server.cache, "float16" if mixed else "float32"})
    assert precision is not None
    recording = Recording(
        side=_describe(server, settings),
        parameters=recorded_parameters(settings, workload),
        workload=workload,
        inputs=inputs,
        own=spelt.own,
        runs=[Run(asked=settings.dtype, precision=precision, outputs=written, sections=sections)],
        notes=[*passes.remarks(), *spelt.notes],
        server=Served(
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
            overlap=passes.overlap,
            failed=passes.failed,
        ),
    )
    recording.words = spell(checkpoint, inputs, items, [])
    if not portable:
        _score_drafter(recording, settings, leftovers)
        recording._scratch = leftovers
    return recording


def _fingerprint(sections: list[Section]) -> str:
    numbers = [[fingerprint_array(values) for _, values in section.listed or []] for section in sections]
    return fingerprint_value([numbers, [[item.targets for item in section.items] for section in sections]])


def _describe(server: Dialect, settings: Settings) -> Side:
    """A name that only the server gave is not kept: it may be a path, or repeat the address."""
    version = VERSION.match(str(server.facts.get("version")))
    named = server.model in (settings.served_model, settings.model)
    drafter = {"drafter": public_name(settings.draft)} if settings.draft else {}
    return Side(
        engine=server.kind,
        model=public_name(server.model) if named else UNSTATED,
        device=UNSTATED,
        fingerprints={"code": fingerprint_code()},
        environment={server.kind: version[0]} if version else {},
        speculation=drafter,
    )


def _score_drafter(recording: Recording, settings: Settings, leftovers: Leftovers) -> None:
    """With the drafter's logits, a sample can be tested for a lean toward it."""
    drafting, section = drafting_of(settings), recording.runs[0].section("sampled")
    if section is None or drafting is None or drafting.checkpoint is None:
        return
    (folder := leftovers.folder(settings.dtype)).mkdir()
    with open_session(TORCH, "drafter") as session:
        session.load(Load(TORCH, drafting.checkpoint, "float32", settings.device), recording.inputs)
        for item in track(section.items, "the drafter"):
            session.score(item.span(recording.inputs), drafter_path(folder, item.key), None, True)
