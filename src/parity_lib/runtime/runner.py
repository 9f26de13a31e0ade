"""What to load, and what every loaded engine looks like."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.common.precision import Precision
from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import OwnTokens
from parity_lib.core.evidence.trace import Question
from parity_lib.core.generation import ORDER, Generation
from parity_lib.runtime.checkpoint import Checkpoint

Reordering = Literal["float64", "shifted"]
REORDERINGS: tuple[Reordering, ...] = ("float64", "shifted")
ANY_ORDER = ContextVar("any order", default=False)
"""Set while the stock path gives only a floor, and no bits to match. It may then add up a product in a faster order."""


@dataclass(frozen=True)
class Weights:
    """What the torch reference holds in place of the checkpoint's own values."""

    source: "Path | Load | None" = None
    """A folder that `Worker.export_weights` wrote, a GGUF file, or a load whose engine has `read_weights`."""
    rounded_to: Precision | None = None
    except_for: tuple[str, ...] = ()
    fingerprint: str = ""
    rounds_activations: bool = False
    """Whether the input of each quantized matrix is rounded to 8 bits, as ggml does it."""

    @property
    def key(self) -> list[Any]:
        return [self.rounded_to, self.except_for, self.fingerprint, self.rounds_activations]

    @property
    def exported(self) -> bool:
        """Such weights are gone with their scratch folder."""
        return isinstance(self.source, Path) and not self.source.is_file()


class Addition(ABC):
    """What a technique adds to a candidate once that is loaded."""

    @property
    def asks(self) -> str | None:
        """What it needs of an engine that has to know while it loads."""
        return None

    @abstractmethod
    def attach(self, runner: "Runner", request: "Load", inputs: Inputs) -> None:
        """Runs beside the model."""

    def fingerprints(self) -> dict[str, str]:
        """Of the files that it brings."""
        return {}


@dataclass(frozen=True)
class Load:
    engine: EngineSpec
    checkpoint: Checkpoint
    dtype: Precision
    device: str = "auto"
    reordering: Reordering | None = None
    weights: Weights = Weights()
    additions: tuple[Addition, ...] = ()
    streamed: bool = False
    """Whether it is to hold one layer's weights at a time."""
    gpu_bytes: float = 0
    """On the device "auto", it keeps off a GPU that has less than this free."""


@dataclass
class Runner:
    """A loaded model. What it cannot do is None."""

    logits: Callable[..., Any] | None = None
    takes_segments: bool = False
    """Whether `logits` also takes `token_type_ids`."""
    chunks: Callable[[list[int], int], Iterator[Any]] | None = None
    """Like `logits`, but so many rows at a time, so that they are never all in memory."""
    some_rows: Callable[[list[int], Sequence[int]], Any] | None = None
    """Like `logits`, but it computes only the rows at these positions."""
    padded: Callable[[list[list[int]], list[list[int]], int], Any] | None = None
    """The logits of several cases in one batch, given their ids, their segments and the token to pad them with."""
    hidden_states: Callable[[], Array | None] | None = None
    """After `logits`, what its head was given."""
    head: Callable[[Array], Any] | None = None
    """The logits for such hidden states."""
    generate: Callable[[list[list[int]], Any], list[Generation]] | None = None
    """It takes the prompts and a `Sampling`, or one for each prompt if its `features` allow."""
    features: frozenset[str] = frozenset()
    decide: Callable[[Sequence[Question]], list[tuple[Array, Array]]] | None = None
    """A decision model's stand-in for `logits`: for each question of a batch, those of its options and actions."""
    own_tokens: Callable[[Inputs], OwnTokens] | None = None
    """How it sees the workload, if there is more to that than a tokenizer."""
    weights: Callable[[dict[str, list[int]]], Iterator[tuple[str, Any]]] | None = None
    """Given the shapes of the checkpoint's tensors, its own, dequantized."""
    weights_for_the_reference: Callable[[Checkpoint], Iterator[tuple[str, Any]]] | None = None
    """The same, for an engine that names them or lays them out otherwise."""
    router_margins: Callable[[], Array | None] | None = None
    """After `logits`, the closest call of a router at each position."""
    kernel_calls: Callable[[], Counter[str]] | None = None
    """The calls so far of each kernel. An engine that offers this promises a fast path, and must show calls."""
    model: Any = None
    """The torch module, where there is one."""
    module: Any = None
    """That of any other library."""
    driven: Any = None
    """The transformers or mlx-lm model, where `generate` is that library's decoding and not the user's own."""
    framework: str = ""
    """The engine of `driven`."""
    store: Any = None
    """What keeps state between requests: it has `generate`, and may have `forget`, `save` and `restore`."""
    function: Callable[..., Any] | None = None
    """The user's function that made it."""
    order: tuple[str, ...] = ORDER
    """In which its sampler applies the temperature and the filters."""
    presumed_order: bool = False
    """Whether that is only the usual order, since the user's code says nothing of its sampler."""
    draft_logits: Callable[[list[int]], Any] | None = None
    """Like `logits`, for whatever drafts for it."""
    eager: bool = False
    """Whether it is known to run the same code while its modules have hooks."""
    batches: bool = True
    """Whether `generate` takes several prompts."""
    one_loop: bool = True
    """Whether a batch goes through the same loop as a single prompt."""
    details: dict[str, str] = field(default_factory=dict)
    """For the report's provenance."""
    together: Callable[[Sequence[Callable[[], None]]], None] | None = None
    """For a streamed model: it runs jobs that call `logits`, and reads each layer once for all of them."""
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    """What every scoring of cases runs inside."""
    synchronize: Callable[[], None] = lambda: None
    tokenizer: Any = None
    precision: Precision | None = None
    """The coarsest among its parameters."""
    quantized: bool = False
    weight_bytes: int | None = None
    """For quantized weights, whose size may not be that of the checkpoint's files."""
    takes_dtype: bool = True
    device: str = "not stated"
    notes: tuple[str, ...] = ()
    kept: dict[str, Any] = field(default_factory=dict)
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
class WeightMismatch:
    """Why the reference cannot hold another model's tensors."""

    reason: str
    altered: str | None = None
    """The name of a tensor that has the right shape, and values that quantization does not explain."""


class WeightMismatchError(ParityError):
    def __init__(self, found: WeightMismatch | str) -> None:
        self.found = found if isinstance(found, WeightMismatch) else WeightMismatch(found)
        super().__init__(found if isinstance(found, str) else f"torch cannot hold these weights: {found.reason}")
