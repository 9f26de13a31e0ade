"""What to load, and what every loaded engine looks like."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parity_lib.arrays import Array
from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.spec import EngineSpec
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import OwnTokens
from parity_lib.evidence.trace import Question
from parity_lib.precision import Precision
from parity_lib.sampling import ORDER, Generation, Sampling

Reordering = Literal["float64", "shifted"]
REORDERINGS: tuple[Reordering, ...] = ("float64", "shifted")


@dataclass(frozen=True)
class Weights:
    """What the torch reference holds in place of the checkpoint's own values."""

    folder: Path | None = None
    """One safetensors file a tensor, as `Session.export_weights` writes them."""
    rounded_to: Precision | None = None
    except_for: tuple[str, ...] = ()
    fingerprint: str = ""


@dataclass(frozen=True)
class Drafting:
    """What drafts for a candidate, and how."""

    kind: Literal["lookup", "mtp", "model"]
    checkpoint: Checkpoint | None = None
    loop: Literal["auto", "parity"] = "auto"
    adaptive: bool = False
    vocabulary: int | None = None

    @property
    def needs_loop(self) -> bool:
        """Whether it asks for what only parity's own loop does."""
        return self.loop == "parity" or self.adaptive or self.vocabulary is not None


@dataclass(frozen=True)
class Speculation:
    """Whose loop speculates, for an engine that parity gave a drafter."""

    alone: str
    batch: str | None
    any_depth: bool


@dataclass(frozen=True)
class Load:
    engine: EngineSpec
    checkpoint: Checkpoint
    dtype: Precision
    device: str = "auto"
    reordering: Reordering | None = None
    weights: Weights = Weights()
    drafting: Drafting | None = None


@dataclass
class Runner:
    """A loaded model. What it cannot do is None."""

    logits: Callable[..., Any] | None = None
    takes_segments: bool = False
    """Whether `logits` also takes `token_type_ids`."""
    generate: Callable[[list[list[int]], Sampling], list[Generation]] | None = None
    decide: Callable[[Sequence[Question]], list[tuple[Array, Array]]] | None = None
    """A decision model's stand-in for `logits`: for each question of a batch, those of its options and actions."""
    own_tokens: Callable[[Inputs], OwnTokens] | None = None
    """How it sees the workload, if there is more to that than a tokenizer."""
    weights: Callable[[dict[str, list[int]]], Iterator[tuple[str, Any]]] | None = None
    """Given the shapes of the checkpoint's tensors, its own under transformers' names, dequantized."""
    router_margins: Callable[[], Array] | None = None
    """After `logits`, the closest call of a router at each position."""
    kernel_calls: Callable[[], Counter[str]] | None = None
    """The calls so far of each kernel. An engine that offers this promises a fast path, and must show calls."""
    model: Any = None
    """The torch module, where there is one."""
    driven: Any = None
    """The transformers or mlx-lm model, where `generate` is that library's decoding and not the user's own."""
    framework: str = ""
    store: Any = None
    """What keeps state between requests: it has `generate`, and may have `forget`, `save` and `restore`."""
    function: Callable[..., Any] | None = None
    """The user's function that made it."""
    order: tuple[str, ...] = ORDER
    """In which its sampler applies the temperature and the filters."""
    draft_logits: Callable[[list[int]], Any] | None = None
    """Like `logits`, for whatever drafts for it."""
    speculation: Speculation | None = None
    synchronize: Callable[[], None] = lambda: None
    tokenizer: Any = None
    precision: Precision | None = None
    """The coarsest among its parameters."""
    quantized: bool = False
    takes_dtype: bool = True
    device: str = "not stated"
    notes: tuple[str, ...] = ()
    bench: Any = None
    """What the jobs of a technique keep beside the model, from one to the next."""

    @property
    def scores(self) -> bool:
        return self.logits is not None or self.decide is not None

    def forward(self, ids: Sequence[int], segments: Sequence[int] = ()) -> Any:
        """A model that takes no segments runs without them, as it would for its users."""
        assert self.logits is not None
        if segments and self.takes_segments:
            return self.logits(list(ids), token_type_ids=list(segments))
        return self.logits(list(ids))


def takes_segments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind_partial(token_type_ids=[])
    except (TypeError, ValueError):  # the second for a compiled function that shows no signature
        return False
    return True


@dataclass(frozen=True)
class Misfit:
    """Why the reference cannot hold another model's tensors."""

    reason: str
    altered: str | None = None
    """The name of a tensor that has the right shape, and values that quantization does not explain."""


class MisfitError(Exception):
    """Its one argument is a `Misfit`."""
