"""Stand between an engine and a logits processor, and keep what each call did."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array, to_float32
from parity_lib.common.precision import EPSILON, Precision, coarsest
from parity_lib.techniques.grammar.evidence import DECODED, Failure, Scenario
from parity_lib.techniques.grammar.parameters import GrammarThresholds

Processor = Callable[[Any, Any], Any]
MOST_TIED = 16


class ProcessorError(Exception):
    """The processor raised its `__cause__`."""


@dataclass(frozen=True)
class TokenSet:
    """A set of token ids in few bytes."""

    size: int
    data: bytes

    @classmethod
    def of(cls, members: Array) -> "TokenSet":
        return cls(len(members), zlib.compress(np.packbits(members).tobytes(), 1))

    def members(self, size: int) -> Array:
        return np.unpackbits(np.frombuffer(zlib.decompress(self.data), np.uint8), count=size).astype(bool)


@dataclass
class Call:
    output: tuple[int, ...]
    """The tokens after the prompt."""
    given: TokenSet
    """The tokens that were open before the call. An earlier processor may have closed some."""
    left: TokenSet
    change: float
    drift: float
    first_choice: int = 0
    forced: bool = False
    best: list[int] = field(default_factory=list)
    removed: float = 0.0


@dataclass
class Watched:
    """One row of one request, before the replay."""

    trial: Scenario
    case: int
    grammar: int | None
    prompt: list[int]
    row: int = 0
    calls: list[Call] = field(default_factory=list)
    unfinite: int = 0
    tokens: list[int] = field(default_factory=list)
    cycles: list[tuple[int, int]] = field(default_factory=list)
    failure: Failure | None = None


class Watch:
    """A processor for one request. Its first call shows where the prompt ends: an engine may pad it, or cut it."""

    def __init__(self, processor: Processor, rows: list[Watched]) -> None:
        self.processor, self.rows = processor, rows
        self.start: int | None = None

    def __call__(self, tokens: Any, logits: Any) -> Any:
        ids, before = _rows(tokens), to_float32(logits).copy()
        self.start = len(ids[0]) if self.start is None else self.start
        try:
            result = self.processor(tokens, logits)
            after = _checked(result, logits)
            if _rows(tokens) != ids:
                raise ValueError("the processor changed the tokens that it was given")
        except (Exception, SystemExit) as error:
            raise ProcessorError from error
        precision = coarsest({str(logits.dtype).rpartition(".")[2]}) or "float32"
        for row, sequence, given, left in zip(self.rows, ids, before, after, strict=True):
            if np.isfinite(given.max()):
                row.calls.append(_describe(tuple(sequence[self.start :]), given, left, precision, row.trial in DECODED))
            else:
                row.unfinite += 1
        return result[:, : before.shape[1]]  # columns that it added are on record, and must not reach the embedding


def _rows(tokens: Any) -> list[list[int]]:
    return tokens.tolist() if tokens.ndim == 2 else [tokens.tolist()]


def _checked(result: Any, logits: Any) -> Array:
    if not isinstance(result, type(logits)):
        raise TypeError(f"the processor returned {type(result).__name__}, and not the logits as {type(logits)}")
    if result.ndim != 2 or len(result) != len(logits):
        raise ValueError(f"the processor turned logits of the shape {list(logits.shape)} into {list(result.shape)}")
    return to_float32(result)


def _size(old: Array, new: Array, largest: float) -> float:
    """Of the logits whose rounding is excused. A constant so large that it wipes them out is not rounding."""
    return max(np.abs(old).max(), min(np.abs(new).max(), largest))


def _describe(output: tuple[int, ...], before: Array, after: Array, precision: Precision, decodes: bool) -> Call:
    """A column that was cut off is closed, and one that holds NaN is not."""
    limits, width, epsilon = GrammarThresholds(), len(before), EPSILON[precision]
    largest = limits.logit_range[precision][1]
    after = np.pad(after, (0, max(width - len(after), 0)), constant_values=-np.inf)
    given, left = before > limits.closed_logit, ~(after <= limits.closed_logit)
    kept = given & left[:width]
    old, new = before[kept], after[:width][kept]
    change = drift = 0.0
    if not np.isfinite(new).all():
        change = drift = np.inf
    elif not np.array_equal(old, new):
        moved = new.astype(np.float64) - old
        change, drift = np.abs(moved).max(), np.ptp(moved) / (epsilon * _size(old, new, largest))
    call = Call(output, TokenSet.of(given), TokenSet.of(left), float(change), float(drift))
    if decodes:
        weights = np.exp(before.astype(np.float64) - before.max())
        call.first_choice, call.removed = int(before.argmax()), float(weights[~kept].sum() / weights.sum())
        call.forced = not kept[call.first_choice]
        if len(old):
            # mlx-lm subtracts the normaliser in the logits' own precision, which can make a tie of two neighbours.
            reach = limits.mask_rounding * epsilon * max(_size(old.max(), new.max(), largest), np.log(width))
            tied = np.flatnonzero(kept & (before >= old.max() - reach))
            call.best = tied[np.argsort(-before[tied], kind="stable")][:MOST_TIED].tolist()
    return call
