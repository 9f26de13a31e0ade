"""Fit the suspects in the blocks that fail, where a trial costs one layer and holds no other block's rounding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.weights.diffs import Value
from parity_lib.runtime.weights.loaded import layer_pattern
from parity_lib.techniques.blocks.activations import Activations
from parity_lib.techniques.blocks.errors import difference, weights_of
from parity_lib.techniques.blocks.evidence import Block, Blocks
from parity_lib.techniques.blocks.measure import BlockMeasurement
from parity_lib.techniques.blocks.patching import run_patched
from parity_lib.techniques.blocks.slices import Failing, standing_out
from parity_lib.techniques.diagnosis.evidence import TENSORS, Change, Lineup, SuspectTrial
from parity_lib.techniques.diagnosis.lineups import CONFIRMED, NEARLY
from parity_lib.techniques.diagnosis.parameters import DiagnosisThresholds
from parity_lib.techniques.diagnosis.probes import STRETCH, Passage, Probe, SuspectRunner
from parity_lib.techniques.diagnosis.search import Search, close, refit

SKETCH = 32
MOST_ROLES, MOST_LAYERS, SAMPLED = 3, 2, 3
HONEST = 1.5
"""A port's own rounding may put this much more variance in a block than the floor has."""
HELPS = 0.9


@dataclass(frozen=True)
class BlockReader:
    """The reference's output less the candidate's, for each of these blocks and each position, as a sketch."""

    seen: Activations
    merged: frozenset[str]
    blocks: tuple[Block, ...]

    def __call__(self, runner: Runner) -> Array:
        found = {block: np.full((len(self.seen.span.ids), SKETCH), np.nan) for block in self.blocks}

        def see(block: Block, own: Array, theirs: Array) -> None:
            if block in found:
                with np.errstate(all="ignore"):
                    error = difference(block, theirs, own) * np.sqrt(weights_of(block, theirs))
                    found[block] = (error @ _projection(own.shape[1])).astype(float)

        run_patched(runner, self.seen, see, self.merged, self.blocks)
        return np.concatenate([*found.values()])


@cache
def _projection(width: int) -> Array:
    """It keeps a mean square."""
    return np.random.default_rng(0).standard_normal((width, SKETCH), np.float32) / np.float32(width**0.5)


class BlockInquiry:
    """Explains one kind of block after another, and then confirms the changes together, also on blocks that pass."""

    def __init__(
        self,
        suspect_runner: SuspectRunner,
        work: BlockMeasurement,
        blocks: Blocks,
        failing: list[Failing],
        limit: float,
    ) -> None:
        self.suspect_runner, self.work, self.blocks, self.limit = suspect_runner, work, blocks, limit
        self.thresholds, self.failing = DiagnosisThresholds(), {each.block for each in failing}
        self.roles: dict[str, list[Failing]] = defaultdict(list)
        for each in dict.fromkeys([*standing_out(failing), *failing]):
            self.roles[each.block.role].append(each)
        self.suspects = {each.change.suspect: each for each in suspect_runner.suspects()}

    def _probe(self, blocks: Sequence[Block]) -> Probe:
        work, seen = self.work, self.work.seen[0]
        length = len(seen.span.ids)
        errors = np.concatenate([work.error(0, block) for block in blocks])
        positions = np.concatenate(
            [np.arange(length) + at * (length + STRETCH) // STRETCH * STRETCH for at in range(len(blocks))]
        )
        passage = Passage(
            item=0,
            case=seen.case,
            span=seen.span,
            ids=None,
            seen=np.repeat(np.where(np.isfinite(errors), 0.0, np.nan)[:, None], SKETCH, axis=1),
            floor=HONEST * np.concatenate([work.floor(0, block) for block in blocks]),
            positions=positions,
            reader=BlockReader(seen, work.merged, tuple(blocks)),
        )
        return Probe(self.suspect_runner, [passage], work.precision, self.limit)

    def run(self, hints: dict[str, Value], tensors: Sequence[str]) -> tuple[Lineup, Lineup | None]:
        """The screening in the first block, and the confirmation. `tensors` are the ways in which some differ."""
        hints = self._other_layer_types() | hints
        suspects = sorted(self.suspects.values(), key=lambda each: each.setting not in hints)
        readings: list[list[Change]] = [[]]
        screenings = []
        for failing in [*self.roles.values()][:MOST_ROLES]:
            worst, fixed = max(failing, key=lambda each: each.ratio * each.off), readings[0]
            probe = self._probe([worst.block])
            if fixed and close(probe, [probe.trial(fixed)], self.thresholds):
                continue
            search = Search(probe, None, hints, self._onset(worst.block), np.inf, self.thresholds)
            others = [each for each in suspects if each.change.suspect not in {change.suspect for change in fixed}]
            trials = [probe.trial([*fixed, Change(suspect=TENSORS, value=kind)]) for kind in tensors]
            trials += search.round(others, fixed)
            best = min(trials, key=lambda trial: trial.left.sum(), default=None)
            helps = best is not None and best.left.sum() < HELPS * np.square(probe.error).sum()
            if best and helps and not close(probe, trials, self.thresholds):
                trials += search.second(best, others, self.suspects)
            screenings.append(probe.lineup(trials))
            if nearly := close(probe, trials, self.thresholds, NEARLY):
                readings = [trial.changes for trial in nearly[: CONFIRMED + 1]]
        if not readings[0]:
            return screenings[0], None
        wide = self._probe(self._sample())
        return screenings[0], wide.lineup([self._confirm(wide, changes, hints) for changes in readings])

    def _onset(self, block: Block) -> int:
        return int(np.argmax(np.nan_to_num(self.blocks.ratios[self.blocks.blocks.index(block)]) > self.limit))

    def _other_layer_types(self) -> dict[str, Value]:
        """The reference's, with the other kind of attention in each layer that fails."""
        if (suspect := self.suspects.get("layer_types")) is None:
            return {}
        layers, own = {each.layer for each in self.failing}, str(suspect.change.own)
        swapped = dict(zip(kinds := layer_pattern(["sliding", "full"]), kinds[::-1], strict=True))
        return {
            "layer_types": "".join(swapped.get(kind, kind) if at in layers else kind for at, kind in enumerate(own))
        }

    def _sample(self) -> list[Block]:
        """Of each kind that fails, some that do and some that do not, from all along the stack."""
        chosen = []
        for role, failing in [*self.roles.items()][: MOST_ROLES + 1]:
            alike = [each for each in self.blocks.blocks if each.role == role]
            chosen.append(max(failing, key=lambda each: each.ratio).block)
            for group in ([each for each in alike if (each in self.failing) == fails] for fails in (True, False)):
                chosen += [group[at] for at in np.linspace(0, len(group) - 1, SAMPLED).astype(int)] if group else []
        return list(dict.fromkeys(chosen))

    def _confirm(self, wide: Probe, changes: list[Change], hints: dict[str, Value]) -> SuspectTrial:
        """A fault may be in a layer or two alone. One of every layer may also stand out in only those."""
        trials = [wide.trial(changes)]
        layers = sorted({each.layer for each in self.failing if each.layer is not None})
        confined = [each for each in changes if each.suspect != TENSORS and self.suspects[each.suspect].layered]
        if confined and 0 < len(layers) <= min(MOST_LAYERS, self.blocks.layers - 1):
            within = [each.model_copy(update={"layer": layer}) for each in confined for layer in layers]
            trials.append(wide.trial([*(each for each in changes if each not in confined), *within]))
        best = trials[-1] if trials[-1].left.sum() < HELPS * trials[0].left.sum() else trials[0]
        if all(change.value in hints.values() for change in best.changes if change.within):
            return wide.trial([each.model_copy(update={"within": None}) for each in best.changes])
        return best if self.work.precision == "float32" else wide.trial(refit(wide, best.changes, self.suspects))
