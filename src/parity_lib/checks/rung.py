"""The checks at one precision: the forward pass, the answers to questions, and decoding alone and in batches."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from parity_lib.checks.answers import answers
from parity_lib.checks.drafts import not_engaged, speculates
from parity_lib.checks.identity import baseline, first_fork, same_bits
from parity_lib.checks.positions import positions
from parity_lib.checks.sampled import Sample
from parity_lib.checks.slices import Standard, objection, overall, slice_ratios, worst_floors
from parity_lib.checks.ties import forks, measure_ties, tally
from parity_lib.checks.verdicts import SEVERITY, Check, Finding, Verdict, count, figure
from parity_lib.evidence.records import PROBES, SCORING, Block, Evidence, Mode, Rung

NAMES: dict[Mode, str] = {
    "forward": "forward pass",
    "action": "action head",
    "alone": "decoding alone",
    "batch": "decoding in a batch",
    "plain": "plain decoding",
    "stop": "stop tokens in a block",
    "sampled": "sampling",
    "warm": "warm requests",
    "cold": "cold requests",
    "seeded": "seeded sampling",
    "restored": "restored from disk",
    "switched": "after other weights",
}
SERVER_NAMES: dict[Mode, str] = NAMES | {"alone": "cold requests", "batch": "concurrent requests"}


class RungAnalysis:
    """The tables that the checks of one rung are read from."""

    def __init__(self, evidence: Evidence, rung: Rung) -> None:
        self.evidence, self.rung, self.precision = evidence, rung, rung.precision
        self.thresholds = thresholds = evidence.thresholds
        self.names = SERVER_NAMES if evidence.server else NAMES
        self.lossy = rung.weights == "unknown"
        self.limit = thresholds.lossy_ratio if self.lossy else thresholds.ratio[rung.precision]
        self.positions = {block.mode: positions(evidence, rung, block) for block in rung.blocks}
        # The logits of an action head have a scale of their own, and its floor must not excuse the others' errors.
        alike = [table for mode, table in self.positions.items() if mode != "action"]
        self.ties = measure_ties(evidence, rung, alike)
        forward = rung.block("forward")
        self.answers = answers(evidence, forward, self.positions["forward"], self.ties) if forward else pd.DataFrame()
        floors = worst_floors([table for table in (*alike, self.answers) if len(table)])
        self.standard = Standard(self.limit, thresholds, floors, forgives_one=rung.precision != "float32" or self.lossy)
        self.slices = {
            block.mode: slice_ratios(
                self.positions[block.mode],
                block.mode,
                self._standard(block.mode),
                prove=not (self.lossy or block.mode in PROBES or block.rests_on_tokens),
            )
            for block in rung.blocks
        }
        self.forks = {
            block.mode: forks(evidence, block, self.positions[block.mode], self.ties)
            for block in rung.blocks
            if block.mode not in (*SCORING, "sampled", "seeded")
        }
        sampled = rung.block("sampled")
        self.sample = None
        if sampled is not None and sampled.draws is not None:
            self.sample = Sample(evidence, sampled, sampled.draws, self.positions["sampled"], rung.precision)

    def _standard(self, mode: Mode) -> Standard:
        if mode == "action":
            return replace(self.standard, worst_floors=worst_floors([self.positions[mode]]))
        return self.standard

    def ratio(self, metric: str = "logits") -> float | None:
        """The error over all positions as a multiple of the floor, from the first pass that has this metric."""
        rows = (overall(slices, metric) for slices in self.slices.values())
        return next((float(row["ratio"]) for row in rows if row is not None), None)

    @cached_property
    def checks(self) -> list[Check]:
        checks = []
        for block in self.rung.compared:
            checks.append(self._check(self.names[block.mode], block, self._findings(block), self._summary(block)))
            if block.mode == "forward" and len(self.answers):
                findings = [*self._answer_findings(), self._too_few_cases(block)]
                checks.append(self._check("answers", block, findings, self._answer_summary()))
        if (plain := self.rung.block("plain")) and not self.rung.block("forward"):
            found = self._check(NAMES["plain"], plain, self._findings(plain), "")
            checks += [found] if found.verdict == "different" else []
        return checks

    def probes(self, passing: Verdict) -> list[Check]:
        """Stop tokens and sampling have no bits to match, and give `passing` when they show nothing amiss."""
        checks = []
        for block in (block for block in self.rung.blocks if block.mode in PROBES):
            probe = {"sampled": self._sampling, "stop": self._stopping}.get(block.mode, self._serving)
            findings, summary = probe(block)
            shown = objection(self.slices[block.mode].query("verdict == 'different'"), self.limit)
            found = [self._not_finite(block), self._overrun(block), shown, *findings]
            worst = max(filter(None, found), key=lambda finding: SEVERITY.index(finding[0]), default=(passing, summary))
            checks += [Check(f"{NAMES[block.mode]} ({self.precision})", *worst)] if worst[1] else []
        return checks

    def _sampling(self, block: Block) -> tuple[list[Finding | None], str]:
        if self.sample is None:
            return [("inconclusive", "the reference cannot hold its lossy weights, so no distribution is known")], ""
        idle = not_engaged(self.evidence, block) if speculates(self.evidence) else None
        return [*self.sample.findings(), ("inconclusive", idle) if idle else None], self.sample.summary()

    def _serving(self, block: Block) -> tuple[list[Finding | None], str]:
        """No summary, and so no pass, where the requests could not have shown a fault."""
        if block.mode == "seeded":
            return [], "" if self.slices[block.mode].empty else self._summary(block)
        idle = block.mode == "switched" and not (self.rung.reuse and self.rung.reuse.switched)
        defect = self._defect(self.forks[block.mode], len(self.positions[block.mode]))
        return [defect], "" if idle else self._summary(block)

    def _stopping(self, block: Block) -> tuple[list[Finding | None], str]:
        ended = len({item.case for item in block.items if item.ending == "silent" or item.tokens[-1] == item.stop})
        idle: Finding = ("inconclusive", "no generation came again to the token that was made a stop; add cases")
        summary = (
            f"in {count(ended, 'case')}, a draft that it had accepted inside a block was made a stop, and it stopped"
        )
        return [self._defect(self.forks["stop"], len(self.positions["stop"])), None if ended else idle], summary

    def _check(self, name: str, block: Block, findings: list[Finding | None], summary: str) -> Check:
        """Faults come before doubts. Bit-for-bit equality needs no statistics, so it overrules only the doubts."""
        name, broken = f"{name} ({self.precision})", self._not_finite(block)
        found = sorted(filter(None, findings), key=lambda finding: -SEVERITY.index(finding[0]))
        faultless = broken is None and not any(verdict == "different" for verdict, _ in found)
        enough = not self._too_few_tokens(block, unless_scored=True)
        if faultless and enough and same_bits(block, self.evidence.inputs.stop_ids):
            what = "logits" if block.candidate is not None else "tokens"
            if block.own_plain and (block.candidate is not None or block.items[0].logprobs is not None):
                what = "tokens and log-probabilities"
            return Check(name, "identical", f"its {what} equal {baseline(block)}'s bit for bit; {summary}")
        return Check(name, *(broken or (found[0] if found else ("equivalent", summary))))

    def _not_finite(self, block: Block) -> Finding | None:
        table, reference = self.positions[block.mode], block.reference
        for item in block.items:
            if item.missing_rows:
                case = self.evidence.inputs.cases[item.case]
                rows = len(case.ids) - item.missing_rows
                return "different", f'it gave {rows} rows of logits for the {len(case.ids)} tokens of case "{case.id}"'
        bad = ~np.isfinite(table["reported"].to_numpy()) if "reported" in table else np.zeros(len(table), bool)
        if block.candidate is not None:
            bad |= (block.candidate.nonfinite > reference.nonfinite) | ~block.candidate.usable
        if (bad := bad & reference.usable).any():
            first = table[bad].iloc[0]
            too = "; the stock path is not finite either, so the model does not fit this dtype"
            return "different", (
                f"NaN or infinity at {count(bad.sum(), 'position')} where the reference has none, first at position "
                f'{first["position"]} of case "{first["case"]}"{"" if block.stock_finite else too}'
            )
        if not reference.usable.all():
            return "inconclusive", "the float32 reference itself gives NaN or infinity; mend the checkpoint first"
        if not block.stock_finite:
            return (
                "inconclusive",
                f"the stock path is not finite in {self.precision}, so there is no floor; try a wider dtype",
            )
        return None

    def _findings(self, block: Block) -> list[Finding | None]:
        findings = [objection(self.slices[block.mode], self.limit)]
        if block.mode not in SCORING:
            findings += [self._overrun(block), self._defect(self.forks[block.mode], len(self.positions[block.mode]))]
        return [self._too_few_cases(block), self._too_few_tokens(block), *findings]

    def _too_few_cases(self, block: Block) -> Finding | None:
        groups, needed = self.positions[block.mode]["group"].nunique(), self.thresholds.fewest_cases
        if groups >= needed:
            return None
        return (
            "inconclusive",
            f"only {count(groups, 'independent case')}; a verdict of equivalent needs {needed}, so add cases",
        )

    def _too_few_tokens(self, block: Block, unless_scored: bool = False) -> Finding | None:
        table, scored = self.positions[block.mode], "forward" in self.positions
        if block.mode not in SCORING and table["step"].max() == 0:
            return "inconclusive", "every generation is one token long, so no step of decoding ran; raise max_tokens"
        needed = self.thresholds.fewest_tokens if scored else self.thresholds.fewest_tokens_alone
        tokens = int((~table["excused"]).sum())
        if not block.rests_on_tokens or tokens >= needed or (scored and unless_scored):
            return None
        remedy = "add cases" if self.evidence.server else "return logprobs or logits in each Generation"
        return "inconclusive", (
            f"it showed {count(tokens, 'token')} and no logits, and tokens alone must number {needed}; "
            f"raise max_tokens, or {remedy}"
        )

    def _overrun(self, block: Block) -> Finding | None:
        cases = [self.evidence.inputs.cases[item.case].id for item in block.items if item.ending == "overrun"]
        if not cases:
            return None
        return (
            "different",
            f'it went on past a stop token or max_tokens in {count(len(cases), "case")}, first "{cases[0]}"',
        )

    def _defect(self, forked: pd.DataFrame, tokens: int) -> Finding | None:
        defects = forked[forked["verdict"] == "defect"]
        # With lossy weights and no logits there is nothing to measure a tie by; the budget check says so.
        if defects.empty or (self.lossy and "forward" not in self.positions):
            return None
        widest = defects.loc[defects["gap"].fillna(np.inf).idxmax()]
        return "different", (
            f"{len(defects)} of {count(tokens, 'token')} are defects: at step {widest['step']} of case "
            f'"{widest["case"]}" the reference puts the chosen token {figure(widest["gap"])} nats behind its own, '
            f"and {self.ties.bound} {figure(widest['tie up to'])}"
        )

    def _summary(self, block: Block) -> str:
        table, slices = self.positions[block.mode], self.slices[block.mode]
        cases = count(table["group"].nunique(), "independent case")
        if block.mode in SCORING:
            unit = "question" if self.evidence.inputs.task == "decision" else "position"
            parts = [f"{count(int(block.told.sum()), unit)} in {cases}"]
        else:
            parts = [f"{count(len(table), 'token')} in {cases}"]
            if (forked := self.forks.get(block.mode)) is not None:
                parts[0] += f", {tally(forked['verdict'], 'fork') or 'no fork'}"
        if block.listed and block.mode not in SCORING and (told := int(block.told.sum())) < len(table):
            parts.append(f"{told:,} came with numbers")
        if (row := overall(slices, "logits")) is not None:
            scale = "its own mean, and no slice stands out" if self.lossy else "the floor"
            proven = not (self.lossy or block.rests_on_tokens)
            bound = f" (at most {figure(row['high'])}; the limit is {figure(self.limit)})" if proven else ""
            parts.append(f"the logit error is {figure(row['ratio'])} times {scale}{bound}")
        elif (row := overall(slices, "logprob")) is not None:
            parts.append(f"its log-probabilities are off by {figure(row['ratio'])} times the floor")
        else:
            parts.append(f"on tokens alone, a fault that changes under {3 / len(table):.1%} of them could hide")
        if block.own_plain and not same_bits(block, stop_ids := self.evidence.inputs.stop_ids):
            plain = {item.case: item for item in block.stock_items or []}
            same = sum(first_fork(item, plain[item.case], stop_ids) is None for item in block.items)
            parts.append(f"{same} of {count(len(block.items), 'generation')} have the tokens of its plain decoding")
        if table["excused"].any():
            inferred = any(item.inferred for item in block.items)
            why = "a text that splits into tokens in two ways" if inferred else "a tie in a router"
            parts.append(f"{count(table['excused'].sum(), 'position')} set aside after {why}")
        return "; ".join(parts)

    def _answer_findings(self) -> list[Finding | None]:
        found = objection(slice_ratios(self.answers, "forward", self.standard, prove=False), self.limit)
        defects = self.answers[self.answers["flip"] == "defect"]
        if defects.empty:
            return [found]
        widest = defects.loc[defects["gap"].fillna(np.inf).idxmax()]
        reason = (
            f"{len(defects)} of {count(len(self.answers), 'answer')} changed by more than a tie: in case "
            f'"{widest["case"]}" the reference puts the chosen option {figure(widest["gap"])} nats behind its own, '
            f"and {self.ties.bound} {figure(widest['allowed'])}"
        )
        return [("different", reason), found]

    def _answer_summary(self) -> str:
        flips = int((self.answers["flip"] != "").sum())
        same = f"{len(self.answers) - flips} of {count(len(self.answers), 'answer')} are the reference's"
        moved = figure(self.answers["candidate_vs_reference"].max())
        same += f", with {tally(self.answers['flip'][self.answers['flip'] != ''], 'flip')}" if flips else ""
        summary = f"{same}; no probability moved by more than {moved}"
        if "original_answer" in self.answers:
            kept = (self.answers["candidate_answer"] == self.answers["original_answer"]).sum()
            summary += f"; with the loss of the weights, {kept} are still the original model's"
        return summary
