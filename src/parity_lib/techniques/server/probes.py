"""A few trial requests, to learn what a server takes, what it shows, and what it accepts and then ignores."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from parity_lib.core.generation import Sampling
from parity_lib.techniques.server.client import RefusedError
from parity_lib.techniques.server.codec import TextCodec
from parity_lib.techniques.server.dialects import Ask, Dialect, LlamaCpp, Vllm
from parity_lib.techniques.server.evidence import Probe
from parity_lib.techniques.server.replies import Name, reading
from parity_lib.techniques.server.validation import vet

TEXT = "On the way to the harbour we counted the boats, and the first one that we saw was"
GREEDY = Sampling(max_tokens=4)
WILD = Sampling(max_tokens=4, temperature=2.0, seed=1)
STEPPED_TOKENS = 3
LONG_TOKENS = 72
"""llama.cpp's attention on a CPU takes another route from 64 queries on."""


def probe(server: Dialect, words: TextCodec, stop_ids: list[int], float32: bool) -> Probe:
    """`float32` is whether that is the precision stated for it."""
    ids, one = words.encode(TEXT), replace(GREEDY, max_tokens=1)
    (first,) = server.send([Ask(TEXT, one)])
    with reading("a description of its model"):
        found = Probe(
            forces_cold=server.forces_cold, slots=server.facts.get("slots"), context=server.facts.get("context")
        )
    with suppress(RefusedError):
        found.tokenizes = server.tokenize(TEXT) is not None
    by_ids = server.attempt(Ask(ids, one))
    # One that takes a list for several prompts, or for text, counts other tokens than were sent.
    found.takes_ids = by_ids is not None and (by_ids.prompt_tokens == len(ids) or by_ids.text == first.text)
    ask = Ask(ids if found.takes_ids else TEXT, GREEDY, cold=True)
    _probe_logprobs(server, found, ask, ids, words)
    found.honours = _honours(server, ask)
    found.unheeded_stops = [token for token in stop_ids if _goes_on_after(server, ask, token, words)]
    if float32 and isinstance(server, LlamaCpp):
        found.disagreement = _disagreement(server, words.encode(f"{TEXT} red. " * 5)[:LONG_TOKENS], found.alternatives)
    return found


def probe_chats(server: Dialect, words: TextCodec) -> Probe:
    """Only what it shows there."""
    found = Probe()
    _probe_logprobs(server, found, Ask(TEXT, GREEDY), words.encode(TEXT), words)
    return found


def _probe_logprobs(server: Dialect, found: Probe, ask: Ask, ids: list[int], words: TextCodec) -> None:
    """`logprobs` is a count for completions, and a switch for chats. Some servers take the second for both."""
    offers = []
    for width, switch in product((*server.widths, 0), (False, True)):
        server.logprobs_are_a_switch = switch
        if (reply := server.attempt(replace(ask, alternatives=width))) is not None and reply.steps:
            most = min(max(len(step.alternatives) for step in reply.steps), width)
            offers.append((most if most > 1 else 0, -width, switch, reply))
            if most > 1:
                break
    if not offers:
        return
    found.logprobs = True
    found.alternatives, _, server.logprobs_are_a_switch, reply = max(offers, key=lambda offer: offer[:2])
    if found.alternatives and reply.ids is None and (plain := server.attempt(replace(ask, alternatives=0))):
        spoilt, whole = (vet(each, ids, None, words) for each in (reply, plain))
        server.misnames |= reply.text == plain.text and spoilt.inferred and not whole.inferred
    if found.alternatives and found.takes_ids:
        scored = server.attempt(replace(ask, alternatives=found.alternatives, score_prompt=True))
        found.scores_prompt = scored is not None and len(scored.prompt_steps) == len(ids) - 1


def _honours(server: Dialect, ask: Ask) -> dict[str, bool]:
    """Leaves out a parameter that it refuses: only one that is taken and has no effect misleads."""

    def text(**changes: float) -> str | None:
        reply = server.attempt(replace(ask, sampling=replace(WILD, **changes)))  # type: ignore[arg-type]
        return None if reply is None else reply.text

    greedy, drawn = text(temperature=0), text()
    if drawn is None:
        return {}
    if drawn == greedy and text(seed=2) == greedy:
        return {"temperature": False}
    pairs: dict[str, tuple[str | None, str | None]] = {"seed": (text(), drawn)}
    if not isinstance(server, Vllm):  # on a CPU, under speculation, one request with top_k kills its engine
        pairs |= {"top_k": (text(top_k=1), greedy), "top_p": (text(top_p=0.001), greedy)}
    return {"temperature": True} | {name: one == other for name, (one, other) in pairs.items() if one is not None}


def _goes_on_after(server: Dialect, ask: Ask, token: int, words: TextCodec) -> bool:
    """A short generation seldom meets a stop token, so one is forced."""
    reply = server.attempt(
        replace(ask, sampling=replace(GREEDY, max_tokens=2), alternatives=int(not server.misnames), forced=(token,))
    )
    tokens: list[Name | None] = [] if reply is None else [*(reply.ids or ())] or [step.token for step in reply.steps]
    return len(tokens) > 1 and words.identify(tokens[0]) == token


def _disagreement(server: Dialect, ids: list[int], width: int) -> float | None:
    """llama.cpp does not say what its cache holds. In 16 bits, a long prompt and a step are rounded differently."""
    lengths, one = range(len(ids) - STEPPED_TOKENS, len(ids)), replace(GREEDY, max_tokens=1)
    server.send([Ask(ids[: lengths[0] - 1], one, cold=True)])
    passes = [[server.send([Ask(ids[:length], one, width, cold)])[0] for length in lengths] for cold in (False, True)]
    spreads = []
    for stepped, whole in zip(*passes, strict=True):
        first, second = (dict(reply.steps[0].alternatives if reply.steps else []) for reply in (stepped, whole))
        pairs = np.array([(value, second.get(name)) for name, value in first.items()], float).reshape(-1, 2)
        if len(pairs := pairs[np.isfinite(pairs).all(axis=1)]) > 1:
            spreads.append(np.diff(pairs).std())
    return float(np.median(spreads)) if spreads else None
