"""Watch what goes into and comes out of each module of a torch or MLX candidate, without changing any of it."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.fingerprints import fingerprint_array
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.generation import Sampling, shared_length
from parity_lib.runtime.function import module_of
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.weights.loaded import bare
from parity_lib.techniques.diagnosis.suspects import span_logits

IN_A_LIST = re.compile(r"(.*?)\.(\d+)((?:\..*)?)")
LAYER = re.compile(r"layers\.(\d+)(\.|:|$)")
LOGITS = "logits"
MOST_BYTES = 2 << 30
"""Past this, only whole layers are watched."""


def tapped_modules(model: Any) -> dict[str, tuple[str, Any]]:
    """Each module with its path, under a name that does not depend on the library: `layers.3.mlp`, or `norm`."""
    modules = {path.replace("_orig_mod.", ""): module for path, module in model.named_modules()}
    lists = Counter(match[1] for path in modules if (match := IN_A_LIST.fullmatch(path)))
    if not lists:
        return {}
    stack, found = lists.most_common(1)[0][0], {}
    for path, module in modules.items():
        match = IN_A_LIST.fullmatch(path)
        around = not path or f"{stack}.".startswith(f"{path}.") or path.endswith("_orig_mod")
        if not around and not re.search("Rotary|RoPE", type(module).__name__):  # its tables may be shifted honestly
            found[f"layers.{match[2]}{match[3]}" if match and match[1] == stack else bare(path)] = (path, module)
    return found


def is_layer(hook: str) -> bool:
    return re.fullmatch(r"layers\.0:in|layers\.\d+:out", hook) is not None


def first_tensor(values: Any) -> Any:
    values = values if isinstance(values, tuple | list) else [values]
    return next((value for value in values if hasattr(value, "shape") and hasattr(value, "dtype")), None)


def by_position(tensor: Any, rows: int, tokens: int) -> Array | None:
    """A copy as `[rows, tokens, width]`, if it is floats for each token."""
    shape = tuple(getattr(tensor, "shape", ()))
    fits = shape[:2] == (rows, tokens) if len(shape) > 2 else len(shape) == 2 and shape[0] == rows * tokens
    return to_float32(tensor).reshape(rows, tokens, -1).copy() if fits and "float" in str(tensor.dtype) else None


class _Watch:
    """A forward pass may come in chunks and steps. Each begins when the embeddings are given token ids."""

    def __init__(self, width: int) -> None:
        self.width, self.bytes = width, 0
        self.embeddings: str | None = None
        self.ids: list[Array] = []
        self.seen: dict[str, list[Array]] = defaultdict(list)
        self.kept: dict[str, Array] = {}
        self.stopped = False

    def __call__(self, hook: str, values: Any) -> None:
        tensor = first_tensor(values)
        if tensor is None or self.stopped:
            return
        if "int" in str(tensor.dtype) and len(tensor.shape) == 2 and self.embeddings in (None, hook):
            self.stopped = bool(self.ids) and len(self.ids[0]) != len(tensor)  # its rows are no longer the same ones
            self.embeddings = hook
            self.ids += [] if self.stopped else [np.array(tensor.tolist())]
        elif self.ids and tensor.shape[-1:] != (self.width,) and (self.bytes < MOST_BYTES or is_layer(hook)):
            self._keep(hook, by_position(tensor, *self.ids[-1].shape))

    def _keep(self, hook: str, copy: Array | None) -> None:
        if copy is not None:
            kept = self.kept.setdefault(_digest(copy), copy)
            self.bytes += copy.nbytes * (kept is copy)
            self.seen[hook].append(kept)

    def of(self, ids: tuple[int, ...]) -> dict[str, Array]:
        """What was seen at as many of these tokens as it ran in one stretch, whatever padding came before."""
        if not self.ids:
            return {}
        stream = np.concatenate(self.ids, axis=1)
        starts = np.argwhere(stream == ids[0]).tolist()
        runs = [(shared_length(stream[row, at:].tolist(), list(ids)), row, at) for row, at in starts]
        length, row, at = max(runs, key=lambda run: run[0], default=(0, 0, 0))
        return {
            hook: np.concatenate([part[row] for part in parts])[at : at + length]
            for hook, parts in self.seen.items()
            if length and [part.shape[1] for part in parts] == [each.shape[1] for each in self.ids]
        }


def watch(
    runner: Runner, span: ScoringRequest, decoding: tuple[list[list[int]], Sampling] | None, width: int, path: Path
) -> int:
    """Score the span, or decode it again from its prompt or batch. Returns how many of its tokens were seen."""
    if (model := module_of(runner)) is None:
        return 0
    seen = _Watch(width)
    with ExitStack() as stack:
        for name, (_, module) in tapped_modules(model).items():
            for undo in _observe(module, name, seen):
                stack.callback(undo)
        if "torch._dynamo" in sys.modules:  # a compiled graph would be built again around each hook
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        logits = None if decoding else span_logits(runner, span)
        if decoding and runner.generate:
            list(runner.generate(*decoding))
    hooks = seen.of(span.ids)
    length = next((len(values) for hook, values in hooks.items() if is_layer(hook)), 0)
    if not length:
        return 0
    if logits is not None and length == len(span.ids):
        hooks[LOGITS] = logits
    _save(hooks, path)
    return length


def _observe(module: Any, name: str, seen: _Watch) -> Iterator[Callable[[], Any]]:
    """Its input before any hook of the user's, and its output after them all."""

    def entering(_module: Any, given: tuple[Any, ...], options: dict[str, Any]) -> None:
        seen(f"{name}:in", [*given, *options.values()])

    if hasattr(module, "register_forward_hook"):
        yield module.register_forward_pre_hook(entering, with_kwargs=True, prepend=True).remove
        yield module.register_forward_hook(lambda _module, _given, output: seen(f"{name}:out", output)).remove
        return
    own = type(module)

    def call(self: Any, *given: Any, **options: Any) -> Any:
        entering(self, given, options)
        output = own.__call__(self, *given, **options)
        seen(f"{name}:out", output)
        return output

    # MLX has no hooks, and Python looks for __call__ on the class.
    object.__setattr__(module, "__class__", type(own.__name__, (own,), {"__call__": call}))
    yield lambda: object.__setattr__(module, "__class__", own)


def _digest(values: Array) -> str:
    return f"{fingerprint_array(values)['sha256']} {values.shape}"


def _save(hooks: dict[str, Array], path: Path) -> None:
    """One module's output is often the next one's input, and is written once."""
    digests = {hook: _digest(values) for hook, values in hooks.items()}
    save_file(
        {digests[hook]: np.ascontiguousarray(hooks[hook]) for hook in hooks}, path, {"hooks": json.dumps(digests)}
    )
