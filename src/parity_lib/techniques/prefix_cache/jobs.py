"""Jobs that run beside a model: have it reuse state between requests, and look at the state that it keeps."""

import importlib
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.timing import stopwatch
from parity_lib.core.generation import Generation, Sampling
from parity_lib.runtime.function import module_of
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.prefix_cache.evidence import State, take_state
from parity_lib.techniques.prefix_cache.fed_tokens import Claim, FedTokens, count_reused

METHODS = ("forget", "save", "restore", "replay")
TORCH_ARRAYS = ("keys", "values", "conv_states", "recurrent_states")


@dataclass
class Watched:
    """A `generate` that keeps its latest answers, their time and kernel calls, and what the model was fed for them."""

    generate: Callable[[list[list[int]], Sampling], list[Generation]]
    synchronize: Callable[[], None]
    kernel_calls: Callable[[], Counter[str]]
    fed: FedTokens
    latest: list[tuple[list[int], Generation]] = field(default_factory=list)
    seconds: float = 0.0
    calls: Counter[str] = field(default_factory=Counter)

    def __call__(self, prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        before = self.kernel_calls()
        with self.fed.recording():
            asked = [list(prompt) for prompt in prompts]
            generations, self.seconds = stopwatch(lambda: list(self.generate(asked, sampling)), self.synchronize)
        self.calls = self.kernel_calls() - before
        self.latest = list(zip(prompts, generations, strict=False))
        return generations


@dataclass(frozen=True)
class Outcome:
    """Of one prompt. The fields are those of a `Request`."""

    cached: int | None
    reused: int | None
    state: State | None


def attach(runner: Runner) -> set[str]:
    """Give a transformers or mlx-lm model a store. Returns which of `METHODS` the engine's store has."""
    if runner.driven is not None:
        runner.store = _store(runner)
    assert runner.generate is not None
    generate = runner.generate if runner.store is None else runner.store.generate
    fed = FedTokens(module_of(runner))
    runner.generate = Watched(generate, runner.synchronize, runner.kernel_calls or Counter, fed)
    # A method of one of these names that a model inherits, or that has no partner, is about something else.
    offered = {name for name in METHODS if callable(getattr(runner.store, name, None))}
    return offered if {"save", "restore"} <= offered else offered - {"save", "restore"}


def _store(runner: Runner) -> Any:
    return importlib.import_module(f"{__package__}.on_{runner.framework}").Store(runner.driven)


def forget(runner: Runner) -> None:
    runner.store.forget()


def save(runner: Runner, folder: Path) -> None:
    folder.mkdir()
    runner.store.save(folder)


def restore(runner: Runner, folder: Path) -> None:
    runner.store.restore(folder)


def replay(runner: Runner, ids: list[int]) -> State:
    """The state after these tokens, from nothing."""
    cache, logits = (runner.store or _store(runner)).replay(ids)
    return take_state(ids, logits, layers_of(cache))


def latest(runner: Runner, with_state: bool) -> tuple[float, Counter[str], list[Outcome]]:
    """The seconds and the kernel calls of the last call, and what became of each of its prompts."""
    watched = runner.generate
    assert isinstance(watched, Watched)
    claims = [Claim(prompt, list(map(int, each.tokens)), _cached(each) or 0) for prompt, each in watched.latest]
    counts = count_reused(watched.fed.streams(), claims)
    outcomes = [
        Outcome(_cached(generation), reused, _state(prompt, generation) if with_state else None)
        for (prompt, generation), reused in zip(watched.latest, counts, strict=True)
    ]
    return watched.seconds, watched.calls, outcomes


def _cached(generation: Generation) -> int | None:
    given = getattr(generation, "cached_tokens", None)
    try:
        if given is None or (operator.index(given) >= 0 and not isinstance(given, bool)):
            return None if given is None else int(given)
    except TypeError:
        pass
    raise ParityError(f"cached_tokens is {given!r}; it must be the number of prompt tokens that were reused")


def _state(prompt: list[int], generation: Generation) -> State:
    cache, logits = getattr(generation, "state", None), getattr(generation, "final_logits", None)
    return take_state([*prompt, *map(int, generation.tokens)], logits, None if cache is None else layers_of(cache))


def layers_of(cache: Any) -> list[Any]:
    """A transformers cache, a list of mlx-lm's, or nested arrays, as nested lists with an entry for each layer."""
    layers = [_torch_layer(layer) for layer in cache.layers] if hasattr(cache, "layers") else _nested(cache)
    if not isinstance(layers, list):
        raise ParityError(
            f"the state of a Generation is a {type(cache).__name__}; give a list with each layer's arrays"
        )
    return layers


def _nested(entry: Any) -> Any:
    if isinstance(entry, list | tuple | Mapping):
        return [_nested(part) for part in (entry.values() if isinstance(entry, Mapping) else entry)]
    if hasattr(entry, "shape") or isinstance(entry, int | float):
        return entry
    if entry is None or isinstance(entry, str):
        return None
    # In mlx-lm 0.32, `state` also holds counters, and room that is not in use or is left over from a trim.
    if hasattr(entry, "caches"):
        return _nested(entry.caches)
    if hasattr(entry, "keys_and_values"):
        return None if entry.empty() else _nested(_in_order(entry))
    if isinstance(getattr(entry, "cache", None), list):
        return _nested(entry.cache)
    if hasattr(entry, "state"):
        return _nested(entry.state)
    raise ParityError(f"the state of a Generation holds a {type(entry).__name__}; give arrays, lists of them, or None")


def _in_order(layer: Any) -> Any:
    """A sliding window is a ring. Where it starts, and how much it holds over, depend on how the tokens were fed."""
    if not (hasattr(layer, "_temporal_order") and hasattr(layer, "keep")):
        return layer.keys_and_values()
    arrays = map(layer._temporal_order, (layer.keys, layer.values))
    return [layer._trim(array.shape[2] - layer.max_size, array) for array in arrays]


def _torch_layer(layer: Any) -> list[Any] | None:
    """Keys and values, recurrent state, and then any other floats that this kind of layer keeps."""

    def has_floats(value: Any) -> bool:
        parts = value.values() if isinstance(value, dict) else [value]
        return any(getattr(getattr(part, "dtype", None), "is_floating_point", False) for part in parts)

    own = getattr(layer, "__dict__", {})
    names = [name for name in TORCH_ARRAYS if name in own]
    names += sorted(name for name, value in own.items() if name not in names and has_floats(value))
    entries = [_nested(own[name]) for name in names]
    return [entry[0] if isinstance(entry, list) and len(entry) == 1 else entry for entry in entries] or None


def has_own_store(runner: Runner) -> bool:
    """A store that parity made is dropped with its model. The user's may outlive it, in a global or on disk."""
    return runner.function is not None and runner.driven is None
