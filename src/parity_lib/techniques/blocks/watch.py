"""Watch the layers of a torch or MLX candidate and their children, without changing what any of them gives."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.evidence.scores import digest_of
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.generation import Sampling, shared_length
from parity_lib.core.passes import FORWARD
from parity_lib.runtime.function import module_of
from parity_lib.runtime.hooks import Hook, Named, hooked
from parity_lib.runtime.logits import span_logits
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.blocks import activations
from parity_lib.techniques.blocks.activations import EMBEDDINGS, HEAD, Activations, Stretch, by_token, floats
from parity_lib.techniques.blocks.layout import Layout


@dataclass
class _Call:
    """One pass through the layers. A case may take several: chunks of its prompt, and then steps."""

    ids: dict[tuple[str, int], Array]
    """Each `[rows, tokens]` of integers that a module was given on the way to the first layer."""
    seen: dict[str, Stretch | None] = field(default_factory=dict)
    """None for a module that ran twice."""


class _Watch:
    def __init__(self, layout: Layout, path: Path) -> None:
        self.layout, self.path = layout, path
        self.calls: list[_Call] = []
        self.integers: dict[tuple[str, int], Array] = {}
        self.tokens = self.width = 0

    def during(self, work: Callable[[], Any]) -> Any:
        layout = self.layout
        outside = [each for each in layout.modules if not each.path]
        outside += [each for each in layout.leaves if layout.layer_of(each.path) is None]
        before: dict[Named, Hook] = {each: partial(self._note_integers, each.path) for each in outside}
        before |= dict.fromkeys(layout.layers, self._begin)
        after: dict[Named, Hook] = {each: partial(self._keep, each.path, True) for each in layout.layers}
        for layer in layout.layers:
            after |= {each: partial(self._keep, each.path, False) for each in layout.children[layer.path]}
        with hooked(before, after):
            return work()

    def _note_integers(self, path: str, given: list[Any], _output: Any) -> None:
        for place, value in enumerate(given):
            if "int" in str(getattr(value, "dtype", "")) and len(value.shape) in (1, 2):
                self.integers[path, place] = np.atleast_2d(value.tolist())

    def _begin(self, given: list[Any], _output: Any) -> None:
        if not self.integers:
            return
        ids, self.integers, self.tokens = self.integers, {}, 0
        for hidden in floats(given)[:1]:
            tokens = math.prod(hidden.shape[: min(2, len(hidden.shape) - 1)])
            if (values := by_token(hidden, tokens)) is not None:
                self.tokens, self.width = values.shape
                self.calls.append(_Call({key: each for key, each in ids.items() if each.size == tokens}))
                self.calls[-1].seen[EMBEDDINGS] = activations.append(self.path, values)

    def _keep(self, path: str, is_layer: bool, _given: list[Any], output: Any) -> None:
        """A layer that leaves its last addition to the next one's norm gives both of the terms."""
        found = [each for each in floats(output) if self.tokens and math.prod(each.shape) == self.tokens * self.width]
        terms = [
            values for each in found[: 2 if is_layer else 1] if (values := by_token(each, self.tokens)) is not None
        ]
        if terms:
            seen = self.calls[-1].seen
            seen[path] = None if path in seen else activations.append(self.path, np.sum(terms, axis=0))

    def of(self, ids: tuple[int, ...], least: int, own_row: int) -> dict[str, list[Stretch]]:
        """What was seen for as many of these tokens as one row ran, from the first on, if they are so many."""
        rows = ((key, row) for call in self.calls for key in call.ids for row in range(len(call.ids[key])))
        streams = sorted(dict.fromkeys(rows), key=lambda stream: stream[1] != own_row)
        found = max(([*self._follow(ids, least, *stream)] for stream in streams), key=_length, default=[])
        if _length(found) < least:
            return {}
        names = [name for name in found[0][0].seen if all(call.seen.get(name) for call, _, _ in found)]
        return {name: [each.part(at, rows) for call, at, rows in found if (each := call.seen[name])] for name in names}

    def _follow(
        self, ids: tuple[int, ...], prompt: int, key: tuple[str, int], row: int
    ) -> Iterator[tuple[_Call, int, int]]:
        """Each call that carries the tokens on, and their place in it. Padding and rejected drafts are passed over."""
        done, rows = 0, None
        for call in (each for each in self.calls if key in each.ids and row < len(each.ids[key])):
            tokens = call.ids[key][row].tolist()
            starts = range(shared_length(tokens, tokens[:1] * len(tokens)) + 1)
            at = max(starts, key=lambda at: shared_length(tokens[at:], ids))
            if (
                length := shared_length(tokens[at:], ids) - done
            ) > 0:  # it has them from the first on, as with no cache
                at += done
            else:
                at, length = 0, shared_length(tokens, ids[done:]) if done else 0
            if done and (not length or len(call.ids[key]) != rows):
                return
            if length:
                done, rows, after = done + length, len(call.ids[key]), tokens[at + length :]
                yield call, row * len(tokens) + at, length
                if after and rows > 1 and (done >= prompt or len(set(after)) > 1):  # another prompt, which begins alike
                    return

    def activations(
        self, case: str, pass_id: str, span: ScoringRequest, least: int, row: int = 0
    ) -> Activations | None:
        layout, stretches = self.layout, self.of(span.ids, least, row)
        ran = [each for each in layout.layers if each.path in stretches]
        if not ran:
            return None
        length, order = sum(each.rows for each in stretches[EMBEDDINGS]), list(stretches)
        kept = {layer.path: [each for each in layout.children[layer.path] if each.path in order] for layer in ran}
        blocks = {
            layer: [layout.part(each) for each in sorted(children, key=lambda each: order.index(each.path))]
            for layer, children in kept.items()
        }
        span = replace(span, ids=span.ids[:length])
        return Activations(case, pass_id, span, self.path, list(map(layout.part, layout.layers)), blocks, stretches)


def _length(found: list[tuple[_Call, int, int]]) -> int:
    return sum(rows for _, _, rows in found)


def is_visible(runner: Runner) -> bool:
    return (model := module_of(runner)) is not None and bool(Layout(model).layers)


def watch_forward(runner: Runner, case: str, span: ScoringRequest, path: Path) -> tuple[Activations | None, str]:
    """With the digest of the logits that it gave while it was watched."""
    if case in (kept := runner.kept.get(__name__, {})):
        return kept[case]
    watch = _Watch(Layout(module_of(runner)), path)
    logits = watch.during(partial(span_logits, runner, span))
    found = watch.activations(case, FORWARD.id, replace(span, start=len(span.ids)), len(span.ids))
    if found and len(logits) == len(span.ids) > 1:
        found.stretches[HEAD] = [activations.append(path, activations.some_columns(logits))]
    return found, digest_of(logits)


def watch_in_passing(runner: Runner, spans: dict[str, ScoringRequest], path: Path) -> None:
    """Where hooks change nothing, these cases are watched as the forward pass scores them, and need not run again."""
    if not (runner.eager and (logits := runner.logits) and is_visible(runner)):
        return
    waiting, kept = {span.ids: case for case, span in spans.items()}, runner.kept.setdefault(__name__, {})

    def watched(ids: list[int], **more: Any) -> Any:
        outputs = []

        def once(*_: Any, **__: Any) -> Any:
            outputs.append(logits(ids, **more))
            return outputs[0]

        case = waiting.get(tuple(ids))
        if case and case not in kept and list(spans[case].segments) == more.get("token_type_ids", []):
            with suppress(Exception):  # a failure of the watch is met again later, and noted then
                kept[case] = watch_forward(replace(runner, logits=once), case, spans[case], path)
        return outputs[0] if outputs else logits(ids, **more)

    runner.logits = watched


def digest_unwatched(runner: Runner, span: ScoringRequest) -> str:
    return digest_of(span_logits(runner, span))


def watch_decoding(
    runner: Runner, pass_id: str, prompts: dict[str, list[int]], sampling: Sampling, path: Path
) -> list[Activations]:
    """One call of `generate`, with these prompts by their case."""
    watch, generate = _Watch(Layout(module_of(runner)), path), runner.generate
    assert generate is not None
    generations = watch.during(lambda: list(generate([*prompts.values()], sampling)))
    found = []
    for row, ((case, prompt), generation) in enumerate(zip(prompts.items(), generations, strict=True)):
        span = ScoringRequest((*prompt, *map(int, generation.tokens[:-1])), start=len(prompt))
        if seen := watch.activations(case, pass_id, span, len(prompt), row):
            found.append(seen)
            if (logits := getattr(generation, "logits", None)) is not None and len(generation.tokens):
                steps = to_float32(logits)[: len(seen.span.ids) - len(prompt) + 1]
                seen.stretches[HEAD] = [
                    activations.append(path, activations.some_columns(steps.reshape(-1, steps.shape[-1])))
                ]
    return found
