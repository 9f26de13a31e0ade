"""Count the prompt tokens that a cache really spared its model, from the token ids that the model was fed."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from parity_lib.runtime.hooks import before_call


class FedTokens:
    """Keeps the ids that go into each embedding of a torch or MLX module. With no module, it sees nothing."""

    def __init__(self, model: Any) -> None:
        modules, self.on = _entrances(model), threading.Event()
        self.calls: list[list[Any]] = [[] for _ in modules]
        # The hooks stay between requests, as torch would compile again for new ones, and go when this object does.
        for module, calls in zip(modules, self.calls, strict=True):
            weakref.finalize(self, before_call(module, partial(_keep, calls, self.on)))

    @contextmanager
    def recording(self) -> Iterator[None]:
        for calls in self.calls:
            calls.clear()
        self.on.set()
        try:
            yield
        finally:
            self.on.clear()

    def streams(self) -> list[list[int]]:
        """For each embedding, the ids of the latest recording, end to end. They are read from the device only now."""
        return [[token for ids in calls for token in _read(ids)] for calls in self.calls]


def _entrances(model: Any) -> list[Any]:
    """A transformers model comes after its embeddings: it shows its ids even where they run compiled."""
    if model is None:
        return []
    embeddings = [
        module for module in model.modules() if any(kind.__name__.endswith("Embedding") for kind in type(module).mro())
    ]
    return [*embeddings, model] if hasattr(model, "can_generate") else embeddings


def _keep(calls: list[Any], on: threading.Event, arguments: list[Any]) -> None:
    ids = next((value for value in arguments if hasattr(value, "dtype")), None)
    if on.is_set() and ids is not None and "int" in str(ids.dtype):
        calls.append(ids.reshape(-1) + 0)  # a copy: an engine may fill one buffer again and again


def _read(ids: Any) -> list[int]:
    with suppress(RuntimeError, ValueError):  # what a compiler traces with has no values
        return ids.tolist()
    return []


@dataclass(frozen=True)
class Claim:
    prompt: Sequence[int]
    answer: Sequence[int]
    cached: int


def count_reused(streams: list[list[int]], claims: list[Claim]) -> list[int | None]:
    """For the prompts of one call, how many of the tokens claimed as cached did not go into the model.

    None where no stream shows even the tokens that the candidate admits to computing: its work is out of sight.
    """
    admitted = [claim.prompt[claim.cached :] for claim in claims]
    stream = next((ids for ids in streams if all(_match(ids, rest)[0] == len(rest) for rest in admitted)), None)
    if stream is None:
        return [None] * len(claims)
    if len(stream) <= sum(map(len, admitted)) + sum(len(claim.answer) for claim in claims):
        return [claim.cached for claim in claims]
    return [_reused(stream, claim) for claim in claims]


def _reused(stream: list[int], claim: Claim) -> int:
    """The stream is longer than the claims explain: by padding, by rejected drafts, or by recomputing."""
    steps = claim.answer[:-1]
    found, start = _match(stream, steps)
    computed, _ = _match(stream[:start] if found == len(steps) else stream, claim.prompt)
    reused = len(claim.prompt) - computed
    # Padding and drafts may equal a few tokens of the prompt by chance.
    return reused if reused == 0 or claim.cached - reused > len(claim.answer) + 1 else claim.cached


def _match(stream: Sequence[int], tokens: Sequence[int]) -> tuple[int, int]:
    """How many of the last tokens are in the stream in order, with anything between them, and where they start."""
    found, start = 0, len(stream)
    for index in reversed(range(len(stream))):
        if found < len(tokens) and stream[index] == tokens[-1 - found]:
            found, start = found + 1, index
    return found, start
