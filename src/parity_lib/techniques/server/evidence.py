"""What is kept of a server: what it was found to offer, its counts for each request, and the numbers that it listed."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from parity_lib.core.passes import ALONE, BATCH, PassSpec
from parity_lib.core.slots import Slot, stored_under
from parity_lib.techniques.prefix_cache.evidence import WARM

Flaw = Literal["placeholder", "impossible", "contradiction", "misnamed"]
"""What can be wrong with a token's log-probabilities, whatever the model computed."""
UNSTATED = "not stated"
PHASES = ("first token", "each later token")
LOADS = ("warm", "concurrent")
"""A server's timings are named "phase, load", and their `stock` is a cold request alone."""


class Drafts(BaseModel):
    """By the server's own counters."""

    drafted: int = 0
    accepted: int = 0
    cycles: int | None = None
    by_position: list[int] = []
    """The cycles in which the first draft was accepted, in which the second was too, and so on."""


class Exchange(BaseModel, populate_by_name=True):
    """One request, and what the server counted for it. None: it does not say."""

    pass_id: str = stored_under("mode")
    case: int
    sent: int
    """The tokens of the prompt."""
    counted: int | None = None
    cached: int | None = None
    drafts: Drafts | None = None
    """Where the counters are the whole server's, the first of several concurrent requests has them all."""
    nonfinite: int = 0
    """Its log-probabilities that are NaN or plus infinity."""
    garbled: bool = False
    """Its text is not that of its token ids."""


class Probe(BaseModel):
    """What a few trial requests showed."""

    alternatives: int = 0
    """The most tokens that it lists at a position."""
    logprobs: bool = False
    takes_ids: bool = False
    scores_prompt: bool = False
    tokenizes: bool = False
    forces_cold: bool = False
    """Whether a request can bypass its cache."""
    slots: int | None = None
    context: int | None = None
    honours: dict[str, bool] = {}
    """For each parameter that was tried, whether it had its effect."""
    unheeded_stops: list[int] = []
    """The reference's stop tokens after which it went on."""
    disagreement: float | None = None
    """In nats, between its own logits for a prompt read at once and read a token at a time."""


class Planted(BaseModel):
    """A fault that was planted in the reference, to see whether tokens alone would have shown it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    claim: str
    behind: dict[str, np.ndarray]
    """For each pass and step, how far the reference puts the faulty model's choice behind its own."""


class TokenizerTrial(BaseModel):
    """A text or a chat that is not of the workload, and how the server's tokens for it differ, if they do."""

    name: str
    at: int | None = None
    expected: list[int] = []
    found: list[int] = []
    counts: tuple[int, int] | None = None
    """The reference's and its own, where it shows no ids."""


class StreamTrial(BaseModel):
    """One greedy request, made in two ways. No text is kept."""

    name: str
    endpoint: str
    kind: Literal["stream", "stop", "streamed stop"]
    fault: Literal["split", "differs", "missed", "cut"] | None = None
    """It split a character; the texts differ otherwise; it went past the stop string; it ended in another place."""
    splits: bool = False
    """Whether the answer has a character of several tokens."""


class ServerLog(BaseModel):
    kind: str
    probe: Probe
    exchanges: list[Exchange] = []
    flaws: dict[Flaw, int] = {}
    """How many positions had each."""
    positions: int = 0
    """How many were asked for their log-probabilities."""
    decimals: int | None = None
    """To how many it rounds its log-probabilities, if it does."""
    counts: dict[str, tuple[int, int]] = {}
    """The reference's count of tokens and its own, for the cases whose text or chat was sent to OpenAI's endpoints."""
    trials: list[TokenizerTrial] = []
    refused: dict[str, str] = {}
    """Its words for each text or chat that the reference takes, and it would not."""
    hidden: list[int] = []
    """Where tokens were read from its text: those that it may leave out of a text."""
    outputs: str = ""
    """The fingerprint of all tokens and numbers from the requests that ran one at a time."""
    planted: list[Planted] = []
    overlap: tuple[int, int] | None = None
    """Of the requests that were sent at once: how many were answered while another was too, and how many there were."""
    streams: list[StreamTrial] = []
    failed: dict[str, str] = {}
    """Why, for each step that it did not finish."""


SERVER = Slot[ServerLog | None]("server", ServerLog | None)
CHATTING = PassSpec(id="chats", name="chat completions", kind="greedy", added=True)
NAMES = {ALONE.id: "cold requests", WARM.id: WARM.name, BATCH.id: "concurrent requests"}
"""What the usual passes are to a server."""
LAUNCHED = "files"
"""The fingerprint that a server has only if parity launched it on a checkpoint."""
