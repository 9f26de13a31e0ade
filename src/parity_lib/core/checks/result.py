"""A verdict, with the tables behind it."""

# ruff: noqa: RUF002 (the names of columns have multiplication and minus signs)

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parity_lib.common.errors import ParityError
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.answers import by_type, changed
from parity_lib.core.checks.latency import latency_table, turns_table
from parity_lib.core.checks.quality import speed_figures
from parity_lib.core.checks.ties import CONTEXT_TOKENS
from parity_lib.core.checks.tokens import LEADING_COLUMNS, pass_texts, read_case, require_known
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.passes import PassId
from parity_lib.core.plugins import plugins
from parity_lib.core.verdicts import EXIT_CODES, Check, Verdict, is_pass
from parity_lib.display.pages import verdict_html
from parity_lib.display.tokens import TokenView

VERDICT_FORMAT = "parity-verdict/1"


@dataclass(repr=False)
class Result:
    """The verdict of a check, with the evidence and the tables behind it. It is true only if the check passed.

    `verdict` is "identical", "equivalent", "different" or "inconclusive", and `sentence` says why. `causes` explains
    a difference, `limits` says what was covered, and `notes` what was not. `read()` shows a case token by token. The
    other methods return DataFrames, and each one's docstring lists its columns. They share these words:

        precision     The dtype that the candidate ran in, such as "float32".
        path          The pass, such as the forward pass or decoding in a batch.
        noise floor   The error that rounding alone gives the reference's own code, on the same tokens.
        stock path    The reference's own code, run at the candidate's precision.
    """

    evidence: Evidence
    verdict: Verdict
    sentence: str
    checks: list[Check]
    notes: list[str]
    """What was not checked, and what a reader should know beside the verdict."""
    analyses: list[Analysis]
    causes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """How far the verdict reaches: lengths, batch sizes, sampling settings and blocks."""

    @property
    def passed(self) -> bool:
        """Whether the verdict is "identical" or "equivalent"."""
        return is_pass(self.verdict)

    @property
    def exit_code(self) -> int:
        """That of `parity run`: 0 if it passed, 1 for "different", and 3 for "inconclusive"."""
        return EXIT_CODES[self.verdict]

    def __bool__(self) -> bool:
        """So that `assert check(...)` cannot pass a result that does not."""
        return self.passed

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.sentence}"

    def _repr_html_(self) -> str:
        checks = self.to_frame().rename(columns={"name": "check"})
        return verdict_html(
            self.verdict, self.sentence, self.causes, self.limits, checks, self.notes, bool(self.analyses)
        )

    if not TYPE_CHECKING:  # a notebook may call a technique's table as a method; the library calls the function

        def __getattr__(self, name: str) -> Any:
            if name not in _tables():
                raise AttributeError(f"a result has no {name!r}", name=name, obj=self)
            return MethodType(_tables()[name], self)

        def __dir__(self) -> list[str]:
            return [*super().__dir__(), *_tables()]

    def to_frame(self) -> pd.DataFrame:
        """A row for each check: its `name`, its `verdict`, and the `reason` for that."""
        return pd.DataFrame(map(asdict, self.checks), columns=["name", "verdict", "reason"])

    def to_dict(self) -> dict[str, Any]:
        """The contents of verdict.json."""
        return {
            "format": VERDICT_FORMAT,
            "verdict": self.verdict,
            "sentence": self.sentence,
            "checks": [asdict(check) for check in self.checks],
            "causes": self.causes,
            "limits": self.limits,
            "notes": self.notes,
            "parameters": self.evidence.parameters,
        }

    def _stack(self, tables: Callable[[Analysis], dict[PassId, pd.DataFrame]]) -> pd.DataFrame:
        parts = [
            table.assign(precision=analysis.precision, path=analysis.names[pass_id])[["precision", "path", *table]]
            for analysis in self.analyses
            for pass_id, table in tables(analysis).items()
            if len(table)
        ]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def positions(self) -> pd.DataFrame:
        """A row for each scored position, in each pass and at each precision. NaN means not measured.

        The main columns come first:

            `precision`, `path`   The candidate's dtype, and the pass.
            `case`, `position`    The case's id, and the position in it, counted from 0.
            `text`                The token at that position. For a classifier or a decision model, the whole input.
            `reference`           The reference's likeliest next token, class or option.
            `candidate`           The candidate's. In greedy decoding, the token that it generated.
            `× noise floor`       The error as a multiple of the noise floor. Infinite where the output is not finite.
            `kl`                  KL(reference || candidate), in nats.

        Errors. Each has its noise floor beside it: `kl_floor`, `logits_floor` and so on.

            `logits`              The mean squared error of the logits, once their mean is subtracted.
            `band0` to `band3`    The same in each quarter of the vocabulary.
            `peak`                The largest squared error of one logit.
            `gap`                 The squared error of the gap between the reference's two likeliest tokens.
            `logprob`             The squared error of the logprob that the candidate reported for its token.

        Quality, against the original model:

            `same_top`            1 if the two have the same likeliest token, and otherwise 0.
            `nll`                 The candidate's negative log-likelihood of the text's own next token.
            `nll_original`        The original model's.
            `kl_original`         With quantized weights, the KL from the original model. `kl` then equals it.
            `kl_own_weights`      The KL from a reference that has the same quantized weights.
            `kl_listed`           The KL over only the top-k tokens that a server returned.

        Decoding:

            `token`, `expected`   The id that the candidate generated, and the reference's likeliest.
            `behind`              How far the reference puts the first below the second, in nats.
            `reported`            The logprob that the candidate reported for its token.
            `has_logprobs`        Whether a server returned usable logprobs here.

        What the checks group and weigh by:

            `item`, `step`        The sequence's number in its pass, and the distance from its first scored position.
            `group`               Cases that are not independent, such as two with one prompt, share this number.
            `kind`, `request`     The kind of case, and the kind of request in a pass that has several.
            `batch_row`           The sequence's place in its batch.
            `weight`              Under 1 where rounding is unstable on both sides, so the position counts for less.
            `router_tie`          Whether a mixture's router was close to choosing other experts.
            `excused`             Whether the checks leave the position out, as after such a tie.
        """
        parts = [text.positions() for text in pass_texts(self.evidence, self.analyses)]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def quality(self) -> pd.DataFrame:
        """The candidate against the original model, with a row for each `precision`.

            `path`                 The forward pass or, if there was none, the first pass of greedy decoding.
            `size`                 Of the candidate's weights, in bytes.
            `tokens`               How many positions were compared.
            `kl`, `kl_p99`         The mean KL and its 99th percentile, in nats.
            `top1`                 Top-1 agreement: the share of positions with the same likeliest token.
            `perplexity_ratio`     The candidate's perplexity over the original's.
            `answers_changed`      How many of the `questions` got another answer.
            `tokens_per_second`    The median speed of decoding, if it was timed.

        Columns such as `kl_low` and `kl_high` give a 95% confidence interval; for speed, the slowest and fastest run.
        """
        evidence, rows = self.evidence, []
        timed = [seconds / each.tokens for each in evidence.timings if each.tokens for seconds in each.candidate]
        for each in self.analyses:
            if each.quality:
                pass_, figures = each.quality
                rows.append(
                    {"precision": each.precision, "path": each.names[pass_.pass_id]}
                    | {"size": evidence.candidate.weight_bytes}
                    | figures
                    | {"answers_changed": changed(each.answers), "questions": len(each.answers)}
                    | speed_figures(timed if each is self.analyses[0] else [])
                )
        return pd.DataFrame(rows)

    def at(self, case: str, position: int) -> pd.DataFrame:
        """One position of one case, with a row for each `precision` and `path` that scored it.

        `text` is the token there, `reference` and `candidate` are each side's first choice, `× noise floor` is the
        error as a multiple of the noise floor, and `kl` is in nats. `read(case, position)` adds the probabilities.
        """
        inputs = self.evidence.inputs
        require_known("case", case, [each.id for each in (*inputs.cases, *inputs.added)])
        table = self.positions().reindex(columns=LEADING_COLUMNS)
        table = table[(table["case"] == case) & (table["position"] == position)]
        return table.drop(columns=["case", "position"]).reset_index(drop=True)

    def read(
        self,
        case: str | None = None,
        position: int | None = None,
        *,
        precision: str | None = None,
        path: str | None = None,
        window: int = 96,
    ) -> TokenView | None:
        """One case, token by token: its text coloured by error, and each side's likeliest tokens at each position.

        Hover over a token, or open the list under the table, for any position. What is left out of the arguments is
        chosen where the error is largest, so `read()` shows the worst case. None if the result has no positions.

        Args:
            case: The id of a case.
            position: The position to show in full, counted from 0. A causal model's error at a token is that of
                its prediction of the next one.
            precision: Such as "float32".
            path: A pass, as the column `path` of `positions()` names it, or its id, such as "forward".
            window: The most tokens to show, around that position.
        """
        if window < 1:
            raise ParityError(f"window is {window}; it must be at least 1")
        if not (texts := pass_texts(self.evidence, self.analyses)):
            return None
        require_known("precision", precision, {each.precision for each in texts})
        texts = [each for each in texts if precision in (None, each.precision)]
        require_known("path", path, {name for each in texts for name in (each.path, each.pass_.pass_id)})
        texts = [each for each in texts if path in (None, each.path, each.pass_.pass_id)]
        return read_case(texts, self.checks, case, position, window)

    def slices(self) -> pd.DataFrame:
        """The error in each slice, or group of positions, for each `precision` and `path`. The verdict rests on these.

        `slice`                Which positions, in words.
        `facet`, `key`         The same for code: what they are grouped by, and the value that they share.
        `metric`               Which error; see `positions`.
        `ratio`                That error as a multiple of the noise floor.
        `low`, `high`          Its confidence bounds. A slice is different if `low` is over the limit.
        `needs`                The lowest limit at which the slice would count as equivalent.
        `positions`, `cases`   How many positions, and how many independent cases, it has.
        `verdict`              The slice's own.
        """
        return self._stack(lambda analysis: analysis.slices)

    def forks(self) -> pd.DataFrame:
        """Each divergence: a generated token that the reference would not have chosen. Defects come first.

        `precision`, `path`        The candidate's dtype, and the pass.
        `case`, `step`             The case's id, and how many tokens had been generated before.
        `after`, `then`            The text before and after it.
        `candidate`, `reference`   The token that each side chose.
        `from`                     With speculative decoding, whether the "draft" or the "target" chose it.
        `gap`                      How far the reference puts the candidate's token below its own, in nats.
        `floor`                    How far rounding moves such a gap at this position.
        `tie up to`                The widest gap that counts as a near-tie.
        `verdict`                  "near-tie", "lossy" (quantization explains it), "set aside" or "defect".
        """
        forks = self._stack(lambda analysis: analysis.forks)
        return (
            forks.sort_values(["verdict", "gap"], ascending=[True, False], ignore_index=True) if len(forks) else forks
        )

    def answers(self) -> pd.DataFrame:
        """A row for each question at each `precision`.

        `case`, `type`, `question`   The case's id, the type of question, and its text.
        `options`                    The possible answers.
        `p_reference`, `p_stock`, `p_candidate`, `p_original`
                                     Each path's probabilities of them. The last is there with quantized weights.
        `candidate_vs_reference`, `candidate_vs_stock`, `stock_vs_reference`, `candidate_vs_original`
                                     The largest difference in one probability between those two paths.
        `gap`                        How far the reference puts the candidate's answer below its own, in nats.
        `flip`                       Empty if the answer is the same, and otherwise its verdict in `flips`.
        """
        parts = [
            analysis.answers.assign(precision=analysis.precision) for analysis in self.analyses if len(analysis.answers)
        ]
        if not parts:
            return pd.DataFrame()
        table = (
            pd.concat(parts, ignore_index=True)
            .drop(columns="options")
            .rename(columns={"kind": "type", "choices": "options"})
        )
        paths = [column for column in table if column.startswith("p_") or "_vs_" in column]
        return table[["precision", "case", "type", "question", "options", *paths, "gap", "flip"]]

    def answers_by_type(self) -> pd.DataFrame:
        """A row for each `precision` and `type` of question.

        `n` counts the questions. `max |candidate − reference|`, `max |candidate − stock|` and `max |stock − reference|`
        are the largest difference in one probability. `same answer as reference` and `same answer as stock` count the
        answers that agree, and `near-ties` and `defects` those that do not. Quantized weights add such columns for the
        original model.
        """
        parts = {analysis.precision: by_type(analysis.answers) for analysis in self.analyses if len(analysis.answers)}
        return pd.concat(parts, names=["precision"]).reset_index(0).reset_index(drop=True) if parts else pd.DataFrame()

    def flips(self) -> pd.DataFrame:
        """Each `question` whose answer changed, with its `case` and `precision`. The widest gap comes first.

        `candidate` and `reference` are the two answers. `gap` is how far the reference puts the first below the second,
        in nats, and `tie up to` the widest gap that counts as a near-tie. `verdict` is as in `forks`.
        """
        rows = [
            {
                "precision": analysis.precision,
                "case": row.case,
                "question": row.question,
                "candidate": row.choices[row.candidate_answer],
                "reference": row.choices[row.reference_answer],
                "gap": row.gap,
                "tie up to": row.allowed,
                "verdict": row.flip,
            }
            for analysis in self.analyses
            for row in analysis.answers.itertuples()
            if row.flip
        ]
        return pd.DataFrame(sorted(rows, key=lambda row: -row["gap"]))

    def worst_cases(self, count: int = 3) -> pd.DataFrame:
        """At each `precision`, the `count` cases with the largest logit error in the forward pass.

        `× noise floor` is the error over the whole `case`, as a multiple of the noise floor. The rest is of the
        `position` with the largest KL: that `KL there`, the text that it comes `after`, and the likeliest token of the
        `candidate` and of the `reference`.
        """
        rows = []
        for analysis in self.analyses:
            pass_ = analysis.comparison.find("forward")
            if pass_ is None or pass_.candidate is None:
                continue
            table, words = analysis.positions["forward"], self.evidence.words
            sums = table.groupby("item")[["logits", "logits_floor"]].sum()
            for item, ratio in np.sqrt(sums["logits"] / sums["logits_floor"]).nlargest(count).items():
                row = table.loc[table["item"] == item, "kl"].idxmax()
                case, position = self.evidence.inputs.cases[item], table.at[row, "position"]
                end = len(case.ids) if self.evidence.inputs.task == "classifier" else position + 1
                names = dict(enumerate(case.options)) if case.decision else words
                rows.append(
                    {
                        "precision": analysis.precision,
                        "case": case.id,
                        "× noise floor": ratio,
                        "position": position,
                        "KL there": table.at[row, "kl"],
                        "after": "".join(case.pieces[:end][-2 * CONTEXT_TOKENS :]),
                        "candidate": names.get(pass_.candidate.top_ids[row, 0], ""),
                        "reference": names.get(pass_.reference.top_ids[row, 0], ""),
                    }
                )
        return pd.DataFrame(rows)

    def deltas(self) -> pd.DataFrame:
        """How far the probabilities of each question moved from the reference's, at each `precision`.

        `question`       Its number, counted from 1 in the order of `type`.
        `case`           The case's id.
        `path`           "candidate" or "stock".
        `delta`          The largest change in one option's probability.
        `rounding`       The most that a near-tie can move one: a gap that is off by g moves it by at most g / 4.
        """
        rows = [
            (each.precision, number, row["case"], row["kind"], path, row[f"{path}_vs_reference"], each.ties.usual / 4)
            for each in self.analyses
            if len(each.answers)
            for number, row in enumerate(each.answers.sort_values("kind", kind="stable").to_dict("records"), 1)
            for path in (("candidate",) if each.precision == "float32" else ("stock", "candidate"))
        ]
        return pd.DataFrame(rows, columns=["precision", "question", "case", "type", "path", "delta", "rounding"])

    def turns(self) -> pd.DataFrame:
        """A row for each timed run: its `work`, its `path` ("stock" or "candidate"), its `turn` and `milliseconds`.

        `ratio`, `low` and `high` are those of that work in `latency`.
        """
        return turns_table(timing for timing in self.evidence.timings if timing.plain)

    def latency(self) -> pd.DataFrame:
        """The median seconds of the `stock` path and the `candidate` for each kind of `work` that was timed.

        `ratio` is the candidate's time over the stock path's, so under 1 is faster. `low` and `high` are its 95%
        confidence interval.
        """
        return latency_table(timing for timing in self.evidence.timings if timing.plain)


def _tables() -> dict[str, Callable[..., Any]]:
    return {table.__name__: table for plugin in plugins() for table in plugin.tables}
