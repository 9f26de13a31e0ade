"""The checks at one precision: the forward pass, the answers to questions, and decoding alone and in batches."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from parity_lib.common.wording import count, figure
from parity_lib.core.checks.answers import answers
from parity_lib.core.checks.identity import baseline, first_fork, same_bits
from parity_lib.core.checks.measured import measured
from parity_lib.core.checks.positions import positions
from parity_lib.core.checks.quality import loss_figures
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.slices import Standard, objection, overall, slice_ratios, worst_floors
from parity_lib.core.checks.ties import Ties, forks, measure_ties, tally
from parity_lib.core.evidence.records import Comparison, Evidence, PassComparison
from parity_lib.core.passes import FORWARD
from parity_lib.core.verdicts import SEVERITY, Check, Finding, Verdict


class Analysis:
    """The tables that the checks of one comparison are read from."""

    def __init__(self, evidence: Evidence, comparison: Comparison, reading: Reading) -> None:
        self.evidence, self.comparison, self.precision = evidence, comparison, comparison.precision
        self.reading, self.thresholds = reading, evidence.thresholds
        self.names = {pass_.pass_id: pass_.spec.name for pass_ in comparison.passes} | reading.names
        self.lossy = comparison.weights == "unknown"
        self.limit = self.thresholds.lossy_ratio if self.lossy else self.thresholds.ratio[self.precision]
        self.positions = {each.pass_id: positions(evidence, comparison, each, reading) for each in comparison.passes}
        # The logits of an action head have a scale of their own, and its floor must not excuse the others' errors.
        # Nor may that of an added pass, which is far higher at a long context.
        added = [self.positions[each.pass_id] for each in comparison.passes if each.spec.added]
        usual = (each for each in comparison.passes if not (each.spec.action_head or each.spec.added))
        alike = [self.positions[each.pass_id] for each in usual] or added
        self.ties = measure_ties(evidence, comparison, alike)
        forward = comparison.find(FORWARD.id)
        self.answers = answers(evidence, forward, self.positions[FORWARD.id], self.ties) if forward else pd.DataFrame()
        floors = worst_floors([table for table in (*alike, self.answers) if len(table)])
        forgives_one = self.precision != "float32" or self.lossy
        # More passes do not raise the chance of a false alarm: the added ones share that of the others.
        share = max(len(comparison.passes) - len(added), 1) / len(comparison.passes)
        thresholds = self.thresholds.model_copy(update={"false_alarm": share * self.thresholds.false_alarm})
        self.standard = Standard(self.limit, thresholds, floors, forgives_one)
        self._usual = alike
        self.slices = {each.pass_id: self._slices(each) for each in comparison.passes}
        self.forks = {
            each.pass_id: forks(evidence, each, self.positions[each.pass_id], self.ties_of(each))
            for each in comparison.passes
            if each.spec.kind == "greedy"
        }
        self.kept: dict[str, Any] = {}
        """What a technique has derived from these tables, so that it does so once."""

    def ties_of(self, pass_: PassComparison) -> Ties:
        if not pass_.spec.added:
            return self.ties
        own = measure_ties(self.evidence, self.comparison, [self.positions[pass_.pass_id]])
        # Among thousands of tokens, some honest fork is wider than a percentile allows.
        return max(replace(own, usual=own.at_router_tie), self.ties, key=lambda each: each.usual)

    def _slices(self, pass_: PassComparison) -> pd.DataFrame:
        table, standard = self.positions[pass_.pass_id], self.standard
        if pass_.spec.action_head:
            standard = replace(standard, worst_floors=worst_floors([table]))
        elif pass_.spec.added:
            standard = replace(standard, worst_floors=worst_floors([*self._usual, table]))
        prove = not (self.lossy or pass_.spec.role == "probe" or pass_.spec.added or pass_.rests_on_tokens)
        return slice_ratios(table, pass_.spec, standard, prove)

    def ratio(self, metric: str = "logits") -> float | None:
        """The error over all positions as a multiple of the floor, from the first pass that has this metric."""
        rows = (overall(slices, metric) for slices in self.slices.values())
        return next((float(row["ratio"]) for row in rows if row is not None), None)

    @cached_property
    def quality(self) -> tuple[PassComparison, dict[str, float]] | None:
        """The forward pass or, without one, the first pass of greedy decoding; and its `loss_figures`."""
        greedy = (each for each in self.comparison.passes if each.spec.kind == "greedy")
        if (pass_ := self.comparison.find(FORWARD.id) or next(greedy, None)) is None:
            return None
        table = measured(self.positions[pass_.pass_id], self.evidence.inputs, self.comparison, pass_)
        return pass_, loss_figures(table)

    @cached_property
    def checks(self) -> list[Check]:
        checks, compared = [], {pass_.pass_id for pass_ in self.comparison.compared}
        for pass_ in self.comparison.compared:
            checks.append(self._check(pass_, self._findings(pass_), self.summary(pass_)))
            if pass_.pass_id == FORWARD.id and len(self.answers):
                found = self._check(
                    pass_, [*self._answer_findings(), self._too_few_cases(pass_)], self._answer_summary()
                )
                checks.append(replace(found, name=f"answers ({self.precision})", id="answers"))
        for pass_ in self.comparison.passes:
            if pass_.spec.role == "baseline" and pass_.pass_id not in compared:
                found = self._check(pass_, self._findings(pass_), "")
                checks += [found] if found.verdict == "different" else []
        return checks

    def check_probe(
        self, pass_: PassComparison, findings: list[Finding | None] | None, summary: str | None, passing: Verdict
    ) -> Check | None:
        """A probe has no bits to match, and gives `passing` when it shows nothing amiss. None stands for the usual."""
        slices = self.slices[pass_.pass_id]
        shown = objection(slices.query("verdict == 'different'") if pass_.spec.role == "probe" else slices, self.limit)
        own = [self.defect(pass_)] if findings is None else findings
        found = filter(None, [self._not_finite(pass_), self._overrun(pass_), shown, *own])
        fine: Finding = (passing, self.summary(pass_) if summary is None else summary)
        finding = max(found, key=lambda each: SEVERITY.index(each[0]), default=fine)
        return self._named(pass_, finding) if finding[1] else None

    def _named(self, pass_: PassComparison, finding: Finding) -> Check:
        name = f"{self.names[pass_.pass_id]} ({self.precision})"
        return Check(name, *finding, id="outputs", pass_id=pass_.pass_id, precision=self.precision)

    def _check(self, pass_: PassComparison, findings: list[Finding | None], summary: str) -> Check:
        """Faults come before doubts. Bit-for-bit equality needs no statistics, so it overrules only the doubts."""
        broken = self._not_finite(pass_)
        found = sorted(filter(None, findings), key=lambda finding: -SEVERITY.index(finding[0]))
        faultless = broken is None and not any(verdict == "different" for verdict, _ in found)
        enough = not self._too_few_tokens(pass_, unless_scored=True)
        if faultless and enough and same_bits(pass_, self.evidence.inputs.stop_ids):
            what = "logits" if pass_.candidate is not None else "tokens"
            if pass_.own_plain and (pass_.candidate is not None or pass_.items[0].logprobs is not None):
                what = "tokens and logprobs"
            return self._named(pass_, ("identical", f"its {what} equal {baseline(pass_)}'s bit for bit; {summary}"))
        return self._named(pass_, broken or (found[0] if found else ("equivalent", summary)))

    def _not_finite(self, pass_: PassComparison) -> Finding | None:
        table, reference = self.positions[pass_.pass_id], pass_.reference
        for item in pass_.items:
            if item.missing_rows:
                case = self.evidence.inputs.case(item.case)
                rows = len(case.ids) - item.missing_rows
                return "different", f'it gave {rows} rows of logits for the {len(case.ids)} tokens of case "{case.id}"'
        bad = ~np.isfinite(table["reported"].to_numpy()) if "reported" in table else np.zeros(len(table), bool)
        if pass_.candidate is not None:
            bad |= (pass_.candidate.nonfinite > reference.nonfinite) | ~pass_.candidate.usable
        if (bad := bad & reference.usable).any():
            first = table[bad].iloc[0]
            too = "; the reference's own code overflows in this dtype too, so use a wider one"
            return "different", (
                f"NaN or infinity at {count(bad.sum(), 'position')} where the reference has none, first at position "
                f'{first["position"]} of case "{first["case"]}"{"" if pass_.stock_finite else too}'
            )
        if not reference.usable.all():
            return "inconclusive", "the float32 reference itself gives NaN or infinity; fix the checkpoint first"
        if not pass_.stock_finite:
            return (
                "inconclusive",
                f"the reference's own code gives NaN or infinity in {self.precision}, so the noise floor cannot be "
                "measured; try a wider dtype",
            )
        return None

    def _findings(self, pass_: PassComparison) -> list[Finding | None]:
        findings = [objection(self.slices[pass_.pass_id], self.limit)]
        if pass_.spec.kind != "prefill":
            findings += [
                self._overrun(pass_),
                self.defect(pass_),
            ]
        return [self._too_few_cases(pass_), self._too_few_tokens(pass_), *findings]

    def _too_few_cases(self, pass_: PassComparison) -> Finding | None:
        groups, needed = self.positions[pass_.pass_id]["group"].nunique(), self.thresholds.fewest_cases
        if groups >= needed or pass_.spec.added:
            return None
        return (
            "inconclusive",
            f"only {count(groups, 'independent case')}; a verdict of equivalent needs {needed}, so add cases",
        )

    def _too_few_tokens(self, pass_: PassComparison, unless_scored: bool = False) -> Finding | None:
        table, scored = self.positions[pass_.pass_id], "forward" in self.positions
        if pass_.spec.added:
            return None
        longer = self.reading.for_longer_answers
        if pass_.spec.kind != "prefill" and table["step"].max() == 0:
            return "inconclusive", f"every generation is one token long, so no decode step ran; {longer}"
        needed = self.thresholds.fewest_tokens if scored else self.thresholds.fewest_tokens_alone
        tokens = int((~table["excused"]).sum())
        if not pass_.rests_on_tokens or tokens >= needed or (scored and unless_scored):
            return None
        remedy = self.reading.for_more_tokens
        return "inconclusive", (
            f"it returned {count(tokens, 'token')} and no logits, and a check on tokens alone needs {needed}; "
            f"{longer}, or {remedy}"
        )

    def _overrun(self, pass_: PassComparison) -> Finding | None:
        cases = [self.evidence.inputs.case(item.case).id for item in pass_.items if item.ending == "overrun"]
        if not cases:
            return None
        return (
            "different",
            f'it kept generating past a stop token or max_tokens in {count(len(cases), "case")}, first "{cases[0]}"',
        )

    def defect(self, pass_: PassComparison) -> Finding | None:
        if (forked := self.forks.get(pass_.pass_id)) is None:
            return None
        tokens = len(self.positions[pass_.pass_id])
        defects = forked[forked["verdict"] == "defect"]
        # With lossy weights and no logits there is nothing to measure a tie by; the budget check says so.
        if defects.empty or (self.lossy and "forward" not in self.positions):
            return None
        widest = defects.loc[defects["gap"].fillna(np.inf).idxmax()]
        return "different", (
            f"{len(defects)} of {count(tokens, 'token')} diverge from the reference beyond rounding: at step "
            f'{widest["step"]} of case "{widest["case"]}" the chosen token is {figure(widest["gap"])} nats below the '
            f"reference's top choice, and {self.ties.bound} {figure(widest['tie up to'])}"
        )

    def summary(self, pass_: PassComparison) -> str:
        table, slices = self.positions[pass_.pass_id], self.slices[pass_.pass_id]
        cases = count(table["group"].nunique(), "independent case")
        if pass_.spec.kind == "prefill":
            unit = "question" if self.evidence.inputs.task == "decision" else "position"
            parts = [f"{count(int(pass_.has_logprobs.sum()), unit)} in {cases}"]
        else:
            parts = [f"{count(len(table), 'token')} in {cases}"]
            if (forked := self.forks.get(pass_.pass_id)) is not None:
                parts[0] += f", {tally(forked['verdict'], 'divergence') or 'no divergence'}"
        if (
            pass_.listed
            and pass_.spec.kind != "prefill"
            and (with_logprobs := int(pass_.has_logprobs.sum())) < len(table)
        ):
            parts.append(f"{with_logprobs:,} had logprobs")
        if (row := overall(slices, "logits")) is not None:
            scale = "its own mean, with no outlier by case or position" if self.lossy else "the noise floor"
            proven = not (self.lossy or pass_.rests_on_tokens or pass_.spec.added)
            upper = f"{self.thresholds.confidence:.0%} upper bound {figure(row['high'])}×"
            bound = f" ({upper}; the limit is {figure(self.limit)}×)" if proven else ""
            parts.append(f"the logit error is {figure(row['ratio'])}× {scale}{bound}")
        elif (row := overall(slices, "logprob")) is not None:
            parts.append(f"the logprob error is {figure(row['ratio'])}× the noise floor")
        else:
            parts.append(f"on tokens alone, a fault that changes under {3 / len(table):.1%} of them could hide")
        if pass_.own_plain and not same_bits(pass_, stop_ids := self.evidence.inputs.stop_ids):
            plain = {item.case: item for item in pass_.stock_items or []}
            same = sum(first_fork(item, plain[item.case], stop_ids) is None for item in pass_.items)
            parts.append(f"{same} of {count(len(pass_.items), 'generation')} match its own plain decoding")
        if table["excused"].any():
            inferred = any(item.inferred for item in pass_.items)
            why = "text that can be tokenized in two ways" if inferred else "a near-tie in an MoE router"
            parts.append(f"{count(table['excused'].sum(), 'position')} not counted after {why}")
        return "; ".join(parts)

    def _answer_findings(self) -> list[Finding | None]:
        found = objection(slice_ratios(self.answers, FORWARD, self.standard, prove=False), self.limit)
        defects = self.answers[self.answers["flip"] == "defect"]
        if defects.empty:
            return [found]
        widest = defects.loc[defects["gap"].fillna(np.inf).idxmax()]
        reason = (
            f"{len(defects)} of {count(len(self.answers), 'answer')} changed beyond rounding: in case "
            f'"{widest["case"]}" the chosen option is {figure(widest["gap"])} nats below the reference\'s top choice, '
            f"and {self.ties.bound} {figure(widest['allowed'])}"
        )
        return [("different", reason), found]

    def _answer_summary(self) -> str:
        flips = int((self.answers["flip"] != "").sum())
        same = f"{len(self.answers) - flips} of {count(len(self.answers), 'answer')} match the reference's"
        moved = figure(self.answers["candidate_vs_reference"].max())
        same += f", with {tally(self.answers['flip'][self.answers['flip'] != ''], 'flip')}" if flips else ""
        summary = f"{same}; no probability moved by more than {moved}"
        if "original_answer" in self.answers:
            kept = (self.answers["candidate_answer"] == self.answers["original_answer"]).sum()
            summary += f"; {kept} match the unquantized model's"
        return summary
