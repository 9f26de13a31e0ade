"""The candidate's outputs on a few cases, and those of the reference with a suspect applied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file

from parity_lib.arrays import Array
from parity_lib.checks.positions import shown
from parity_lib.collect import cache
from parity_lib.collect.reference import Reference
from parity_lib.engines.base import Weights
from parity_lib.engines.session import Session
from parity_lib.engines.suspects import Suspect, list_suspects, read_outputs
from parity_lib.errors import EngineError, ParityError
from parity_lib.evidence.diagnosis import TENSORS, Change, Lineup, Trial
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Block
from parity_lib.evidence.trace import Span
from parity_lib.faults.registry import added_suspects
from parity_lib.fingerprints import fingerprint_code, fingerprint_value
from parity_lib.precision import Precision

CALL_TOKENS = 24
"""A call costs about as much as this many more tokens, since it reads every weight."""
STRETCH = 16
"""Positions of one case that count as one observation."""
OUTLIER = 4.0
FEWEST_ROWS = 8


@dataclass(frozen=True)
class Passage:
    """One item of a pass, and the numbers that the candidate showed for each of its rows. NaN is no number."""

    item: int
    case: str
    span: Span
    ids: Array | None
    """The tokens whose log-probabilities it showed. None: it showed all logits, and these are their sketches."""
    seen: Array
    floor: Array
    """For each row, the variance that rounding gives one of those numbers."""
    positions: Array
    stock: Array | None = None
    """The same numbers from the stock path."""

    @property
    def cost(self) -> int:
        return len(self.span.ids) + CALL_TOKENS


def alone(span: Span) -> Span:
    """A decision model's question, without the others of its batch."""
    return replace(span, batch=span.batch[span.row :][:1], row=0)


def passages_of(block: Block, table: pd.DataFrame, inputs: Inputs) -> dict[int, Passage]:
    """By item. `table` is the block's positions. An item that showed only tokens has none."""
    if (numbers := _numbers(block, table)) is None:
        return {}
    ids, seen, floor = numbers
    blank = table["excused"].to_numpy() | ~shown(table)
    seen = np.where(blank[:, None] | ~np.isfinite(seen), np.nan, seen)
    found = {}
    for item, rows in table.groupby("item").indices.items():
        if np.isfinite(seen[rows]).any():
            span, case = alone(block.items[item].span(inputs, block.mode)), table["case"].iloc[rows[0]]
            own_ids, positions = None if ids is None else ids[rows].clip(0), table["position"].to_numpy()[rows]
            stock = block.stock.sketch[rows] if ids is None and block.stock is not None else None
            found[int(item)] = Passage(int(item), case, span, own_ids, seen[rows], floor[rows], positions, stock)
    return found


def _numbers(block: Block, table: pd.DataFrame) -> tuple[Array | None, Array, Array] | None:
    floor, listed = table["logits_floor"].to_numpy(), block.listed
    if block.candidate is not None and block.candidate.sketch.shape[1]:
        if (
            block.stock is not None
            and (sketched := np.nanmean((block.stock.sketch - block.reference.sketch) ** 2, 1)).any()
        ):
            # Errors keep to a few directions, which the sketch's fixed signs happen to stretch or shrink.
            with np.errstate(invalid="ignore", divide="ignore"):
                floor = floor * np.clip(np.nanmedian(sketched / block.floor.bands.mean(axis=1)), 0.5, 2)
        return None, np.where(block.candidate.usable[:, None], block.candidate.sketch.astype(float), np.nan), floor
    if listed is not None and listed.ids.shape[1]:
        return listed.ids, np.where(listed.known & listed.told[:, None], listed.logprobs.astype(float), np.nan), floor
    if "reported" in table:
        return table[["token"]].to_numpy(), table[["reported"]].to_numpy(), table["logprob_floor"].to_numpy()
    return None


class Bench:
    """The loaded reference. Signatures are cached as its scores are, so a second candidate costs next to nothing."""

    def __init__(self, session: Session, key: object, folder: Path, tensors: Path | None) -> None:
        self.session, self.key, self.folder, self.tensors = session, key, folder, tensors
        self.added = added_suspects()
        self.known: dict[str, Array] = {}
        self.unsaved: list[str] = []
        self.broken: set[str] = set()
        self.spent = 0
        """In tokens. What the cache answers counts too, or a second run could search further than the first."""

    def suspects(self, layer: int | None = None) -> list[Suspect]:
        return self.session.apply(list_suspects, layer, self.added)

    def read(self, changes: Sequence[Change], passages: Sequence[Passage]) -> list[Array]:
        how = [(change.suspect, change.value, change.layer) for change in changes]
        shared = not any(change.suspect in (TENSORS, *self.added) for change in changes)
        asked = [(astuple(each.span), None if each.ids is None else each.ids.tolist()) for each in passages]
        names = [fingerprint_value([self.key, how, each]) for each in asked]
        fresh = {}
        for name, passage in zip(names, passages, strict=True):
            if name not in self.known:
                self.spent += passage.cost
                path = self.folder / f"{name}.safetensors"
                if shared and (path.exists() or cache.fetch(path)):
                    self.known[name] = load_file(path)["outputs"]
                else:
                    fresh[name] = passage
        if fresh:
            self.known |= dict(zip(fresh, self._run(changes, list(fresh.values())), strict=True))
        if shared and not self.added and not self.broken & {change.suspect for change in changes}:
            self.unsaved += fresh
        return [self.known[name] for name in names]

    def _run(self, changes: Sequence[Change], passages: list[Passage]) -> list[Array]:
        """A suspect that this model cannot run gives no numbers, and so matches nothing."""
        requests = [(each.span, each.ids) for each in passages]
        try:
            return self.session.apply(read_outputs, changes, requests, self.added, self.tensors)
        except EngineError:
            if not changes:
                raise
            self.broken.add(changes[-1].suspect)
            return [np.full(each.seen.shape, np.nan) for each in passages]

    @property
    def notes(self) -> list[str]:
        return [f"The suspect {name} could not run on this model, and was left out." for name in sorted(self.broken)]

    def save(self) -> None:
        for name in self.unsaved:
            path = self.folder / f"{name}.safetensors"
            save_file({"outputs": np.ascontiguousarray(self.known[name])}, path)
            cache.keep(path)


@contextmanager
def open_bench(reference: Reference, weights: Weights | None, tensors: Path | None = None) -> Iterator[Bench]:
    """A user's suspect may patch anything, so it gets a process that is never used again, and nothing is cached."""
    engine = replace(reference.plain, name="with added suspects") if added_suspects() else reference.plain
    request = replace(reference.request("float32", weights), engine=engine)
    with reference.open(request) as (session, loaded):
        how = [fingerprint_code("faults"), astuple(replace(request.weights, folder=None))]
        key = [reference.identity, how, loaded.environment, loaded.device, loaded.canary]
        yield (bench := Bench(session, fingerprint_value(key), reference.scratch.path, tensors))
        if session.canary() != loaded.canary:
            cast(Any, session).close()
            raise ParityError("a suspect left the reference changed; it must make every change through its site")
    bench.save()


class Probe:
    """Some passages. Errors and signatures are `[rows, numbers]`, weighted so that their plain sums can be compared."""

    def __init__(
        self, bench: Bench, passages: Sequence[Passage], precision: Precision, limit: float, unbiased: bool = False
    ) -> None:
        """`unbiased` leaves out what all rows have in common."""
        self.bench, self.passages, self.precision = bench, list(passages), precision
        self.unbiased = unbiased
        seen = np.concatenate([each.seen for each in passages])
        self.base = self._outputs([])
        self.valid = np.isfinite(seen) & np.isfinite(self.base)
        self.rows = self.valid.any(axis=1)
        floor, self.scale = np.concatenate([each.floor for each in passages]), np.ones((len(seen), 1))
        numbers = np.maximum(self.valid.sum(axis=1), 1)
        error, weight = np.square(self._weighted(seen)).sum(axis=1) / numbers, np.zeros(len(seen))
        weight[self.rows] = _weights(error[self.rows], floor[self.rows], precision, limit)
        self.scale = np.sqrt(weight / numbers)[:, None]
        self.error, self.floor = self._weighted(seen), weight * floor
        stocks = [each.stock for each in passages if each.stock is not None]
        self.stock = self._weighted(self._joined(stocks)) if stocks and precision != "float32" else None
        places = [(index, position // STRETCH) for index, each in enumerate(passages) for position in each.positions]
        self.stretches = np.unique(np.array(places)[self.rows], axis=0, return_inverse=True)[1].reshape(-1)

    @property
    def cost(self) -> int:
        return sum(each.cost for each in self.passages)

    def _outputs(self, changes: Sequence[Change]) -> Array:
        return self._joined(self.bench.read(changes, self.passages))

    def _joined(self, parts: Sequence[Array]) -> Array:
        width = self.passages[0].seen.shape[1]
        return np.concatenate(
            [np.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=np.nan) for part in parts]
        )

    def _weighted(self, outputs: Array) -> Array:
        """Less the reference's. Several log-probabilities of a row are centred, so that a normaliser plays no part."""
        difference = np.where(self.valid, np.nan_to_num(outputs - self.base, nan=1e6).clip(-1e6, 1e6), 0.0)
        if self.passages[0].ids is not None and difference.shape[1] > 1:
            mean = difference.sum(axis=1, keepdims=True) / np.maximum(self.valid.sum(axis=1, keepdims=True), 1)
            difference = (difference - mean) * self.valid
        if self.unbiased:
            difference = (difference - difference.sum(axis=0) / np.maximum(self.valid.sum(axis=0), 1)) * self.valid
        return difference * self.scale

    def signature(self, changes: Sequence[Change]) -> Array:
        return self._weighted(self._outputs(changes))

    def _sums(self, values: Array) -> Array:
        return values.reshape(len(values), -1).sum(axis=1)[self.rows].astype(np.float32)

    def trial(self, changes: Sequence[Change], either_way: bool = False) -> Trial:
        signature = self.signature(changes)
        sums = {"size": signature**2, "along": signature * self.error, "left": (self.error - signature) ** 2}
        sums |= {} if self.stock is None else {"control": signature * self.stock}
        return Trial(
            changes=list(changes), either_way=either_way, **{name: self._sums(each) for name, each in sums.items()}
        )

    def lineup(self, trials: Sequence[Trial]) -> Lineup:
        return Lineup(
            precision=self.precision,
            cases=list(dict.fromkeys(each.case for each in self.passages)),
            stretches=self.stretches.astype(np.int32),
            error=self._sums(self.error**2),
            floor=self._sums(self.floor),
            trials=list(trials),
        )


def _weights(error: Array, floor: Array, precision: Precision, limit: float) -> Array:
    """Less for a position that rounding upsets, and for one whose error would outweigh the other failing ones."""
    scale = floor + OUTLIER * np.median(floor)
    relative = error / np.maximum(floor, np.median(floor))
    failing = relative[relative > limit**2]
    # In 16 bits, rounding alone can wreck a few positions.
    usual = np.median(failing) if len(failing) >= (1 if precision == "float32" else FEWEST_ROWS) else limit**2
    return OUTLIER * usual / np.maximum(relative, OUTLIER * usual) / scale
