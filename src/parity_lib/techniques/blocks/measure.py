"""Set what was watched beside the reference, block by block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.common.privacy import foreign
from parity_lib.core.evidence.floor import rounding_error
from parity_lib.runtime.reference import Reference, Visit
from parity_lib.runtime.runner import Load, Runner, Weights
from parity_lib.runtime.scoring import Job
from parity_lib.techniques.blocks.activations import Activations
from parity_lib.techniques.blocks.errors import Compared, candidate_errors, floor_errors, router_ties
from parity_lib.techniques.blocks.evidence import Block, Blocks, Watched
from parity_lib.techniques.blocks.layout import Layout

LEAST_ROUNDINGS = 3
"""No floor is under the cost of rounding a block's output so many times. In float32 a sum rounds once for each term."""
WIDEST_SHIFT = 1e4
"""A shift of the positions that moves a block by this many times its float64 error is no rounding."""
JITTER = 4
"""In units of the last place: about what rounding does to a router's scores."""


class BlockMeasurement:
    """Its visits may ride along with the reference's scoring, so that a streamed layer is read once for both."""

    def __init__(
        self,
        seen: Sequence[Activations],
        reference: Reference,
        weights: Weights | None,
        precision: Precision,
        suffices: Callable[["BlockMeasurement"], bool] = lambda _: False,
    ) -> None:
        """Each path can only raise the floor. So once that `suffices`, the other paths are not run."""
        self.seen, self.reference, self.precision, self.suffices = seen, reference, precision, suffices
        self.exact = replace(reference.request("float32", weights), engine=reference.plain)
        stock = (
            replace(self.exact, reordering="float64")
            if precision == "float32"
            else replace(self.exact, dtype=precision)
        )
        self.paths = [stock, replace(self.exact, dtype=precision, reordering="shifted")]
        self.merged = frozenset[str]()
        self.layers = 0
        self.problem: ParityError | None = None
        self.ties: list[dict[Block, Array]] = []
        self.errors: list[dict[Block, Compared]] = []
        self.floors: list[list[dict[Block, Array]]] = []

    def visits(self) -> list[Visit]:
        self.floors, self.ties = [], [{} for _ in self.seen]
        self.forget()

        def exact() -> list[Job]:
            return self._jobs(lambda index: partial(candidate_errors, keep=self._kept(index)))

        def floor(path: int) -> list[Job]:
            has_a_floor = self.floors or self.precision == "float32"
            if len(self.floors) < path or (has_a_floor and self.suffices(self)):
                return []
            return self._jobs(lambda index: partial(floor_errors, exact=self.errors[index], kept=self._kept(index)))

        def ties() -> list[Job]:
            jitter = JITTER * EPSILON[self.precision]
            return [] if self.precision == "float32" else self._jobs(lambda _: partial(router_ties, jitter=jitter))

        return [
            self.visit(self.exact, lambda: [_count_layers], lambda found: setattr(self, "layers", found[0])),
            self.visit(self.exact, exact, partial(setattr, self, "errors")),
            self.visit(self.exact, ties, partial(setattr, self, "ties")),
            *(self.visit(path, partial(floor, at), self.floors.append) for at, path in enumerate(self.paths)),
        ]

    def _jobs(self, job: Callable[[int], Callable[..., Any]]) -> list[Job]:
        return [partial(job(index), seen=each, unpatched=self.merged) for index, each in enumerate(self.seen)]

    def visit(self, request: Load, jobs: Callable[[], Sequence[Job]], keep: Callable[[list[Any]], None]) -> Visit:
        """One that fails costs the cases beside it nothing. `make` says why."""

        def kept(found: list[Any]) -> None:
            self.problem = self.problem or next((each for each in found if isinstance(each, ParityError)), None)
            if self.problem is None:
                keep(found)

        return Visit(request, lambda: [] if self.problem else [partial(_or_why, job) for job in jobs()], kept)

    def make(self, visits: Sequence[Visit] = ()) -> None:
        """These visits, and any that are still waiting."""
        self.reference.visit(visits)
        if self.problem:
            raise self.problem

    def forget(self) -> None:
        """Drop the reference's outputs from the disk."""
        for index in range(len(self.seen)):
            self._kept(index).unlink(missing_ok=True)

    def _kept(self, index: int) -> Path:
        return self.seen[index].path.with_suffix(f".reference-{index}")

    def error(self, sequence: int, block: Block) -> Array:
        """NaN at a router's tie."""
        return np.where(self.ties[sequence].get(block, False), np.nan, self.errors[sequence][block].error)

    def floor(self, sequence: int, block: Block) -> Array:
        """At each position the largest of the honest paths' errors, and at least their usual one."""
        size, exact = self.errors[sequence][block].size, self.precision == "float32"
        roundings = self.seen[sequence].width if exact else LEAST_ROUNDINGS
        floor = roundings * rounding_error(1.0, self.precision) ** 2 * size
        for is_shifted, path in enumerate(self.floors):
            found = path[sequence].get(block, 0 * size)
            found = np.where(found < 1e20, found, 0)
            if not is_shifted or np.median(found) < WIDEST_SHIFT**2 * np.median(floor):
                floor = np.maximum(floor, found)
        return np.maximum(floor, max(np.median(floor), 1e-30))

    def blocks(self) -> Blocks:
        blocks = list(dict.fromkeys(block for each in self.errors for block in each))
        blocks = sorted((each for each in blocks if each.name not in self.merged), key=self._place)
        errors, floors = np.full((2, len(blocks), sum(len(each.span.ids) for each in self.seen)), np.nan)
        start = 0
        for index, (seen, found) in enumerate(zip(self.seen, self.errors, strict=True)):
            columns = slice(start, start := start + len(seen.span.ids))
            for row, block in enumerate(blocks):
                if block in found:
                    errors[row, columns], floors[row, columns] = self.error(index, block), self.floor(index, block)
        return Blocks(
            blocks=blocks,
            layers=self.layers,
            sequences=[
                Watched(case=each.case, pass_id=each.pass_id, length=len(each.span.ids), prompt=each.span.start)
                for each in self.seen
            ],
            log_ratios=(np.log(np.maximum(errors / floors, 1e-6)) / 2).astype(np.float16),
            floors=np.sqrt(np.nanmedian(floors, axis=1)).astype(np.float32),
            peaks=np.sqrt(np.nanmax(floors, axis=1) / np.nanmedian(floors, axis=1)).astype(np.float32),
            skipped=[at for at in range(self.layers) if not any(each.ran(at) for each in self.seen)],
            merged=sorted(self.merged),
        )

    def _place(self, block: Block) -> float:
        return {"embeddings": -1, "head": self.layers}.get(block.kind, (block.layer or 0) + (block.kind == "layer") / 2)


def _count_layers(runner: Runner) -> int:
    return len(Layout(runner.model).layers)


def _or_why(job: Job, runner: Runner) -> Any:
    try:
        return job(runner)
    except ParityError as error:
        return ParityError(str(error))
    except Exception as error:
        return ParityError(f"the reference could not take its hidden states ({type(error).__name__}: {foreign(error)})")
