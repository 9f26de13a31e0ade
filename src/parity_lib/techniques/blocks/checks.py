"""The checks of the blocks, of the measured constants and of the leads."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from parity_lib.common.wording import count, figure
from parity_lib.core.evidence.records import Comparison, Evidence, PassComparison
from parity_lib.core.verdicts import Check, Verdict
from parity_lib.runtime.weights.loaded import bare
from parity_lib.techniques.blocks.evidence import BLOCKS, Block, Blocks
from parity_lib.techniques.blocks.parameters import BlockThresholds
from parity_lib.techniques.blocks.slices import failing_blocks, gross_positions, in_another_basis, standing_out
from parity_lib.techniques.blocks.wording import block_name, constant_claim, measured_on

CHECKS = ("blocks", "constants", "leads")
NOT_FINITE = 1e12


class Judged:
    """What the blocks show at one precision."""

    def __init__(self, evidence: Evidence, comparison: Comparison, blocks: Blocks) -> None:
        self.blocks, self.comparison, self.precision = blocks, comparison, comparison.precision
        self.inputs, self.thresholds = evidence.inputs, BlockThresholds.of(evidence.thresholds)
        self.limit = self.thresholds.block_ratio[self.precision]
        self.failing = failing_blocks(blocks, self.precision, self.thresholds)
        self.comparable = not in_another_basis(blocks, self.failing, self.thresholds)
        self.coarse = [
            each
            for each, floor in zip(blocks.blocks, blocks.floors, strict=True)
            if floor > self.thresholds.coarse_floor
        ]

    @cached_property
    def strays(self) -> list[Block]:
        """Those that are far off at some position. In a mixture, that may be a tie that was not found."""
        gross = gross_positions(self.blocks, self.precision, self.thresholds)
        return [each for each, stray in zip(self.blocks.blocks, gross, strict=True) if stray.any()]

    @property
    def unwatched(self) -> list[str]:
        """The passes that it made, and whose blocks were not watched as far as they went."""
        passes = (each for each in self.comparison.compared if not (each.spec.action_head or each.spec.added))
        return [each.spec.name for each in passes if not self._covers(each)]

    def _covers(self, pass_: PassComparison) -> bool:
        watched = [each for each in self.blocks.sequences if each.pass_id == pass_.pass_id]
        if pass_.spec.kind == "prefill":
            longest = max((each.length for each in watched), default=0)
            return all(len(item.span(self.inputs).ids) <= longest for item in pass_.items)
        steps = max((each.length - each.prompt + 1 for each in watched), default=0)
        return all(len(item.tokens) <= steps for item in pass_.items)

    def _changed_unseen(self) -> list[str]:
        """The tensors that differ, and that lie in no block fine enough to show whether it matters."""
        fine = tuple(
            f"{bare(each.name)}." for each in self.blocks.blocks if each.kind == "block" and each not in self.coarse
        )
        return [each.name for each in self.blocks.leads.changed if not bare(each.name).startswith(fine)]

    @property
    def vouches(self) -> bool:
        """Whether they pass, and stand for all of the path that gave the outputs."""
        blocks = self.blocks
        layers = {each.layer for each in blocks.blocks if each.kind == "layer"}
        enough = blocks.log_ratios.shape[1] >= self.thresholds.block_positions and 2 * len(layers) > blocks.layers
        doubts = (self.failing, self.strays, self.unwatched, blocks.skipped, self.coarse and self._changed_unseen())
        return blocks.reproduces and enough and not any(doubts)

    def checks(self, passing: Verdict) -> Iterator[Check]:
        def check(name: str, verdict: Verdict, reason: str, id: str = "") -> Check:
            return Check(f"{name} ({self.precision})", verdict, reason, id, precision=self.precision)

        # A path that was watched in another form may have a fault that the real one has not.
        same_path = self.blocks.reproduces or not self.comparison.find("forward")
        blamed: Verdict = "different" if same_path else "inconclusive"
        if self.failing and self.comparable:
            yield check("blocks", blamed, self.fault())
        elif self.comparable:
            yield check("blocks", passing, self._summary())
        if constants := self.blocks.constants:
            yield check("constants", blamed, f"it {constant_claim(constants[0])}, {measured_on(constants)}")
        elif measured := {kind: number for kind, number in self.blocks.constants_compared.items() if number}:
            compared = (f"{kind} ({count(number, 'module')})" for kind, number in measured.items())
            reason = f"measured with test inputs, these match the reference's: {', '.join(compared)}"
            yield check("constants", passing, reason)
        for kind, (block, ratio) in self.shown_leads.items():
            reason = (
                f"its {kind} differ from the reference's ({self._leads(kind)}), and in {block} that causes an error "
                f"of {figure(ratio)}× the noise floor"
            )
            yield check(f"loaded {kind}", blamed, reason, id="leads")

    @property
    def shown_leads(self) -> dict[str, tuple[str, float]]:
        explained, least = self.blocks.leads.explained, self.thresholds.lead_ratio
        return {kind.split()[-1]: found for kind, found in explained.items() if found[1] > least[kind]}

    def fault(self) -> str:
        first = standing_out(self.failing)[0]
        size = "is not finite" if first.ratio > NOT_FINITE else f"is about {figure(first.ratio)}× its noise floor"
        others = f"; in all, {len(self.failing)} of {len(self.blocks.blocks)} blocks fail" if self.failing[1:] else ""
        watched = "" if self.blocks.reproduces else "; but hooking its blocks changed its outputs"
        return (
            f"with the same input on both sides, the error of {block_name(first.block)} {size} at {first.off:,} of "
            f"{count(first.positions, 'position')}{first.where}; the limit is {figure(self.limit)}×{others}{watched}"
        )

    def _summary(self) -> str:
        blocks, usual = self.blocks, self.blocks.usual
        steps = sum(max(each.length - each.prompt, 0) for each in blocks.sequences)
        where = count(blocks.log_ratios.shape[1], "position") + (f", {steps} of them decode steps" if steps else "")
        mixtures = np.isnan(blocks.ratios[[each.experts and each.kind == "block" for each in blocks.blocks]])
        where += f", leaving out the {mixtures.mean():.0%} at an MoE router's near-tie" if mixtures.any() else ""
        return (
            f"{count(len(blocks.blocks), 'block')}, each run on the same input on both sides, at {where}; the worst "
            f"block's median error is at most {figure(usual.max())}× the noise floor (the limit is "
            f"{figure(self.limit)}×), so an error of {100 * self.limit * np.median(blocks.floors):.2g}% in a typical "
            "block's output would show"
        )

    def _leads(self, kind: str) -> str:
        leads = self.blocks.leads
        listed = [f"{each.name} {each.detail}" for each in leads.tensors]
        if kind == "settings":
            listed = [f"{name} = {theirs} instead of {ours}" for name, (ours, theirs) in leads.settings.items()]
        return "; ".join(listed[:2]) + (f"; and {len(listed) - 2:,} more" if listed[2:] else "")

    def notes(self) -> Iterator[str]:
        blocks = self.blocks
        if not self.comparable:
            yield (
                "Its blocks were not judged: its hidden states are far from the reference's at one end of the model "
                "and in most layers, as happens when a port rotates or scales them."
            )
            return
        if not blocks.reproduces and self.comparison.find("forward"):
            yield (
                "Hooking its blocks changed its outputs, as happens with a compiled model. So the block checks do not "
                "cover the code that really ran."
            )
        if blocks.merged:
            yield (
                f"The port defines the output of {count(len(blocks.merged), 'block')} differently, such as "
                f"{blocks.merged[0]}. Each was compared together with the next block."
            )
        if self.unwatched:
            yield f"Its blocks were not checked, or not at every position, in: {', '.join(self.unwatched)}."
        if not self.failing and (strays := self.strays):
            yield (
                f"At too few positions to count as a fault, the error of {count(len(strays), 'block')} is far over "
                f"the limit in {self.precision}, first {strays[0].name}. A near-tie in an MoE router can cause that."
            )
        if unmeasured := [kind for kind, compared in blocks.constants_compared.items() if not compared]:
            yield f"These constants could not be measured in any of its modules: {', '.join(unmeasured)}."
        if self.coarse:
            yield (
                f"In {self.precision}, rounding moves {count(len(self.coarse), 'block')} by over "
                f"{self.thresholds.coarse_floor:.0%}, so only a large fault would show there: "
                f"{', '.join(each.name for each in self.coarse[:4])}{' and more' if self.coarse[4:] else ''}."
            )
        for kind in ("settings", "tensors") if not (self.failing or blocks.constants) else ():
            conventions = kind == "tensors" and all(each.fate in ("shifted", "scaled") for each in blocks.leads.tensors)
            if getattr(blocks.leads, kind) and not conventions and kind not in self.shown_leads:
                yield (
                    f"Its {kind} differ from the reference's ({self._leads(kind)}), but no block's output shows it. "
                    "Either that is a convention of the port, or it matters only on inputs that these cases lack."
                )


def judged(evidence: Evidence) -> list[Judged]:
    return [Judged(evidence, each, blocks) for each in evidence.comparisons if (blocks := BLOCKS.of(each))]
