"""What only a cache report measures: the rounding floor of each layer's state, and cold against warm latency."""

from dataclasses import replace

from parity_lib.collect.cache import Scratch
from parity_lib.collect.prepare import checkpoint_of
from parity_lib.collect.reference import Reference
from parity_lib.collect.requests import Client
from parity_lib.collect.reuse import long_text, usable_splits
from parity_lib.engines import reuse
from parity_lib.engines.base import REORDERINGS, Load
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import parse_engine
from parity_lib.evidence.receipts import Reuse, State, distances, layer_of
from parity_lib.evidence.records import Block, Evidence, Run, Timing
from parity_lib.precision import EPSILON, Precision
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings

TURNS = 4


def with_floor(found: Reuse, reference: Reference, precision: Precision) -> Reuse:
    """The paths that give the floor of the logits, on the tokens of the receipts and of the longest state."""
    shown = [request.state for request in found.requests if request.state and request.state.values is not None]
    shown.sort(key=lambda state: len(state.ids))
    receipts = [request.state for request in found.requests if request.state and request.temperature is not None]
    texts = sorted({tuple(state.ids) for state in (*receipts, *found.replays, *shown[-1:]) if state.values is not None})
    if not texts:
        return found

    def states(request: Load) -> list[State]:
        with reference.open(replace(request, engine=reference.plain)) as (session, _):
            return [
                session.apply(reuse.replay, list(ids)) for ids in track(texts, f"floor of the state in {precision}")
            ]

    exact = states(reference.request("float32"))
    paths = [replace(reference.request(precision), reordering=kind) for kind in REORDERINGS]
    floor: dict[int, float] = {}
    for request in paths if precision == "float32" else [reference.request(precision)]:
        for pair in zip(exact, states(request), strict=True):
            for place, error in distances(*pair).items():
                floor[layer_of(place)] = max(floor.get(layer_of(place), EPSILON[precision] / 2), error)
    return found.model_copy(update={"floor": floor})


def time_reuse(evidence: Evidence, settings: Settings) -> list[Timing]:
    """Cold and warm requests take turns. Each turn's text has a new first token, so that no store holds it."""
    inputs, engine, checkpoint = evidence.inputs, parse_engine(settings.candidate), checkpoint_of(settings, "candidate")
    if not any(rung.reuse for rung in evidence.rungs):
        return []
    splits = usable_splits(checkpoint, settings) or [max(len(case.ids) for case in inputs.cases)]
    scratch, one = Scratch(), Sampling(max_tokens=1)
    client, timings = Client(inputs, scratch.path), []
    with open_session(engine, "candidate", settings.timeout) as session:
        session.load(Load(engine, checkpoint, settings.dtype, settings.device), inputs)
        client.use(session)
        for length in sorted({splits[0], splits[-1]}):
            timing = Timing(work=f"answer after {length} tokens", stock=[], candidate=[])
            for turn in track(range(1 + TURNS), "timing"):
                first = (inputs.width // 2 + len(client.history)) % inputs.width
                prompt = [first, *long_text(inputs, length)[1][1:]]
                item, missed, cold = client.try_out(prompt, one)
                _, hit, warm = client.try_out([*prompt, *item.tokens, prompt[-1]], one)
                if turn and 2 * (missed or 0) < length < 2 * (hit or 0):
                    timing.stock.append(cold)
                    timing.candidate.append(warm)
            timings += [timing] if len(timing.stock) > 1 else []
    scratch.remove()
    return timings


def pair_with_recomputed(blocks: list[Block], run: Run) -> None:
    """The warm requests can be `identical` only if every one of them was also served cold."""
    assert run.reuse is not None
    cold, requests = run.section("cold"), run.reuse.requests
    twins = {requests[item.key].twin: item for item in (cold.items if cold else [])}
    for block in (block for block in blocks if block.mode == "warm"):
        if all(item.key in twins for item in block.items):
            block.stock_items = [twins[item.key].model_copy(update={"number": item.key}) for item in block.items]
