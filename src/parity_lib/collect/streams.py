"""Time a server's streams: cold and alone, then warm, then among concurrent requests, in turns."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from parity_lib.collect.served import open_server
from parity_lib.engines.servers.client import ServerError
from parity_lib.engines.servers.dialects import Ask, Dialect
from parity_lib.engines.servers.probes import TEXT
from parity_lib.engines.servers.replies import reading
from parity_lib.evidence.records import Evidence, Timing
from parity_lib.evidence.served import LOADS, PHASES
from parity_lib.privacy import publishable
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings

REPEATS = 5
CONCURRENT = 4
STREAM = Sampling(max_tokens=8)
NONCE_DIGITS = 6


def time_streams(evidence: Evidence, settings: Settings) -> list[Timing]:
    """Each timing's `stock` is a cold request alone. A server that dies here cannot pass."""
    assert evidence.server is not None
    timings = {
        (phase, load): Timing(work=f"{phase}, {load}", stock=[], candidate=[]) for phase in PHASES for load in LOADS
    }
    try:
        server = open_server(settings)
        try:
            _take_turns(server, timings)
        except ServerError as error:
            evidence.notes.append(f"Latency could not be measured ({publishable(error)}).")
        server.require_answer()
    except ServerError as error:
        evidence.server.failed["timing"] = publishable(error)
    return [timing for timing in timings.values() if len(timing.stock) > 1]


def _take_turns(server: Dialect, timings: dict[tuple[str, str], Timing]) -> None:
    for repeat in track(range(1 + REPEATS), "timing"):
        cold = _stream(server, ask := _fresh())
        loaded = [_stream(server, replace(ask, cold=False)), _crowded(server)]
        for (phase, load), timing in timings.items() if repeat else ():
            if (alone := cold[PHASES.index(phase)]) and (other := loaded[LOADS.index(load)][PHASES.index(phase)]):
                timing.stock.append(alone)
                timing.candidate.append(other)


def _fresh() -> Ask:
    """It begins with a number that no cache has seen."""
    return Ask(f"{secrets.randbelow(10**NONCE_DIGITS):0{NONCE_DIGITS}}. {TEXT}", STREAM, cold=True)


def _crowded(server: Dialect) -> tuple[float, float]:
    """The means over several cold requests at once."""
    with ThreadPoolExecutor(CONCURRENT) as pool:
        found = list(pool.map(lambda ask: _stream(server, ask), [_fresh() for _ in range(CONCURRENT)]))
    first, later = ([seconds for seconds in each if seconds] for each in zip(*found, strict=True))
    return sum(first) / max(len(first), 1), sum(later) / max(len(later), 1)


def _stream(server: Dialect, ask: Ask) -> tuple[float, float]:
    """The seconds to the first token, and for each later one. 0 where the stream had none."""
    body = server.body(ask) | {"stream": True, "stream_options": {"include_usage": True}}
    arrivals, tokens = [], 0
    for seconds, data in server.client.events(server.path, body):
        with reading("a stream of completions"):
            brings_text, counted = server.read_event({} if data.strip() == "[DONE]" else json.loads(data))
            tokens = int(counted or tokens)
        if brings_text:
            arrivals.append(seconds)
    if not arrivals:
        return 0.0, 0.0
    return arrivals[0], (arrivals[-1] - arrivals[0]) / max((tokens or len(arrivals)) - 1, 1)
