"""How a candidate behind a URL takes part in a run and in its verdict."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from parity_lib.common.errors import ParityError
from parity_lib.common.wording import figure
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Judging, Speed
from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, Recording, Timing
from parity_lib.core.plugins import known_passes, parse_engine
from parity_lib.core.settings import Settings
from parity_lib.core.verdicts import Check
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.techniques.server.checks import check_kv_cache, check_server
from parity_lib.techniques.server.evidence import CHATTING, NAMES, SERVER, UNSTATED
from parity_lib.techniques.server.measure import cut_to_listed, plant_faults
from parity_lib.techniques.server.notes import basis, server_limits, server_notes
from parity_lib.techniques.server.parameters import RUNTIMES, ServerParameters, ServerThresholds, is_url, server_at
from parity_lib.techniques.server.passes import usual_requests, warm_requests
from parity_lib.techniques.server.record import record_server
from parity_lib.techniques.server.splits import after_doubtful_splits
from parity_lib.techniques.server.tables import server_acceptance, server_turns
from parity_lib.techniques.server.timing import time_streams
from parity_lib.techniques.speculative.evidence import DRAFTER
from parity_lib.workloads.cases import Workload


class Server(LiveTechnique):
    order = 10
    parameters, thresholds = ServerParameters, ServerThresholds
    passes, slots = (CHATTING,), (SERVER,)
    tables = (server_acceptance, server_turns)
    uses = ("faults",)
    replaces = ("speculative", "prefix_cache")

    def parse_engine(self, text: str) -> EngineSpec | None:
        if text in RUNTIMES:
            return EngineSpec("runtime", text, loads=False)
        if re.fullmatch(r"[\w.-]+:\d+(/.*)?", text):
            raise ParityError(f'"{text}" looks like a server; put http:// or https:// before it')
        return server_at(text) if is_url(text) else None

    def passes_instead(self, settings: Settings) -> list[Pass] | None:
        return usual_requests() if parse_engine(settings.candidate).kind == "server" else None

    def record(
        self, workload: Workload, inputs: Inputs, settings: Settings, passes: Sequence[Pass], portable: bool
    ) -> Recording | None:
        engine = parse_engine(settings.candidate)
        if engine.kind == "runtime":
            raise ParityError(
                f"{engine.name} is a server: give its URL as candidate, or let `parity run checkpoint` launch it"
            )
        if engine.kind != "server":
            return None
        if warm_requests() not in passes and any(each.spec.kind == "greedy" for each in passes):
            others = [each for each in passes if each.spec.id not in known_passes() or each.spec.added]
            usual = [each for each in usual_requests() if not each.spec.added or any(one.spec.added for one in others)]
            passes = [*usual, *(each for each in others if each.spec != CHATTING)]
        return record_server(workload, inputs, ServerParameters.of(settings), passes, portable)

    def measure(self, measurement: Measurement) -> None:
        if (log := SERVER.of(measurement.recording)) is None:
            return
        if measurement.settings.require == "identical":
            raise ParityError("a server's recording needs a live reference, and cannot be required to be identical")
        measurement.comparison.exact = False
        for pass_ in measurement.comparison.passes:
            cut_to_listed(pass_, measurement, log)

    def conclude(self, evidence: Evidence, reference: Reference, settings: Settings) -> None:
        if log := SERVER.of(evidence):
            log.planted = plant_faults(evidence.comparisons[0], reference)

    def time(self, evidence: Evidence, settings: Settings, usual: Callable[[], list[Timing]]) -> list[Timing]:
        return time_streams(evidence, settings) if SERVER.of(evidence) else usual()

    def took_part(self, evidence: Evidence) -> bool:
        return SERVER.of(evidence) is not None

    def read(self, evidence: Evidence, reading: Reading) -> None:
        if (log := SERVER.of(evidence)) is None:
            return
        side = evidence.candidate
        reading.subject = side.engine
        if side.model != UNSTATED:
            reading.qualify(f'serving "{side.model}"')
        if DRAFTER in side.details:
            reading.qualify(f"with {side.details[DRAFTER]} drafting")
        # It may add up the whole vocabulary in float32, a token at a time, and round the result.
        summing = ServerThresholds.of(evidence.thresholds).summing_error * evidence.inputs.vocab_size
        reading.logprob_error = max(summing, 10.0**-log.decimals / 12**0.5 if log.decimals else 0.0)
        reading.names, reading.excuse = NAMES, partial(after_doubtful_splits, evidence, log)
        reading.another_path_ran = reading.tests_tokens = reading.explains_gaps = True
        reading.for_more_tokens, reading.for_logits = "add cases", "the server must return top logprobs"
        reading.precision = check_kv_cache(evidence)

    def first_checks(self, judging: Judging) -> list[Check]:
        return check_server(judging.evidence, judging.analyses)

    def limits(self, judging: Judging) -> list[str]:
        log = SERVER.of(judging.evidence)
        return server_limits(log, judging.analyses[0]) if log else []

    def notes(self, judging: Judging) -> list[str]:
        log = SERVER.of(judging.evidence)
        return server_notes(judging.evidence, log, judging.analyses[0]) if log else []

    def support(self, judging: Judging) -> str | None:
        log = SERVER.of(judging.evidence)
        return f"on {basis(log, judging.analyses[0])}, no token diverges beyond a near-tie" if log else None

    def speed(self, result: Result, usual: list[Speed | str]) -> list[Speed | str]:
        if SERVER.of(result.evidence) is None:
            return usual
        if (turns := server_turns(result)).empty:
            return []
        medians = turns[turns["load"] == "cold"].groupby("phase", sort=False)["milliseconds"].median()
        times = ", ".join(f"{phase} {figure(median)} ms" for phase, median in medians.items())
        return [f"For one uncached request: {times}. A server is not timed against the reference."]


TECHNIQUE = Server()
