"""A verdict, with the tables behind it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from parity_lib.checks.answers import by_type
from parity_lib.checks.drafts import cycle_table, rates
from parity_lib.checks.failures import times_the_floor
from parity_lib.checks.measured import measured
from parity_lib.checks.rung import NAMES, RungAnalysis
from parity_lib.checks.ties import CONTEXT_TOKENS
from parity_lib.checks.verdicts import EXIT_CODES, Check, Verdict, passes
from parity_lib.evidence.records import Evidence, Mode

VERDICT_FORMAT = "parity-verdict/1"


@dataclass(repr=False)
class Result:
    evidence: Evidence
    verdict: Verdict
    sentence: str
    checks: list[Check]
    notes: list[str]
    """What was not checked, and what a reader should know beside the verdict."""
    rungs: list[RungAnalysis]
    causes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return passes(self.verdict)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def __bool__(self) -> bool:
        """So that `assert check(...)` cannot pass a result that does not."""
        return self.passed

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.sentence}"

    def _repr_html_(self) -> str:
        from parity_lib.report.pages import verdict_html

        return verdict_html(self)

    def to_frame(self) -> pd.DataFrame:
        """The checks."""
        return pd.DataFrame(map(asdict, self.checks))

    def to_dict(self) -> dict[str, Any]:
        """The contents of verdict.json."""
        return {
            "format": VERDICT_FORMAT,
            "verdict": self.verdict,
            "sentence": self.sentence,
            "checks": [asdict(check) for check in self.checks],
            "causes": self.causes,
            "notes": self.notes,
            "parameters": self.evidence.parameters,
        }

    def _stack(self, tables: Callable[[RungAnalysis], dict[Mode, pd.DataFrame]]) -> pd.DataFrame:
        parts = [
            table.assign(precision=rung.precision, path=rung.names[mode])[["precision", "path", *table]]
            for rung in self.rungs
            for mode, table in tables(rung).items()
            if len(table)
        ]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def positions(self) -> pd.DataFrame:
        """Every scored position. `kl`, `logits`, `peak` and `gap` are squared errors, each beside its `_floor`.

        NaN is what was not measured. With lossy weights, `kl` is `kl_original`, which the budget judges. Beside it
        is `kl_own_weights`, from the reference on the candidate's weights, or a server's `kl_listed`.
        """
        return self._stack(
            lambda each: {
                block.mode: measured(each.positions[block.mode], each.rung, block) for block in each.rung.blocks
            }
        )

    def at(self, case: str, position: int) -> pd.DataFrame:
        """One position of one case, in each pass that has it: its error, and each side's likeliest next token."""
        rows, words = [], self.evidence.words
        for rung in self.rungs:
            for block in rung.rung.blocks:
                table, ratios = rung.positions[block.mode], times_the_floor(rung, block)
                for row in np.flatnonzero((table["case"] == case) & (table["position"] == position)):
                    chosen = block.candidate.top_ids[row, 0] if block.candidate else table.get("token", {}).get(row)
                    tokens = {"candidate": chosen, "reference": block.reference.top_ids[row, 0]}
                    rows.append(
                        {"precision": rung.precision, "path": rung.names[block.mode], "times the floor": ratios[row]}
                        | {
                            side: "" if token is None else words.get(token, f"<{token}>")
                            for side, token in tokens.items()
                        }
                    )
        return pd.DataFrame(rows)

    def reproduction(self) -> str | None:
        """A few lines of Python that run the shortest failing case again. None if no case fails."""
        from parity_lib.report.reproduction import reproduction

        return reproduction(self)

    def slices(self) -> pd.DataFrame:
        """Every slice's error as a multiple of the floor, with its bounds and its verdict."""
        return self._stack(lambda rung: rung.slices)

    def forks(self) -> pd.DataFrame:
        """Every generated token that the reference would not have chosen: defects first, and the widest gap first."""
        forks = self._stack(lambda rung: rung.forks)
        return (
            forks.sort_values(["verdict", "gap"], ascending=[True, False], ignore_index=True) if len(forks) else forks
        )

    def answers(self) -> pd.DataFrame:
        """Every question, with each option's probability under each path."""
        parts = [rung.answers.assign(precision=rung.precision) for rung in self.rungs if len(rung.answers)]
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
        parts = {rung.precision: by_type(rung.answers) for rung in self.rungs if len(rung.answers)}
        return pd.concat(parts, names=["precision"]).reset_index(0).reset_index(drop=True) if parts else pd.DataFrame()

    def flips(self) -> pd.DataFrame:
        """The questions whose answer changed, the widest gap first."""
        rows = [
            {
                "precision": rung.precision,
                "case": row.case,
                "question": row.question,
                "candidate": row.choices[row.candidate_answer],
                "reference": row.choices[row.reference_answer],
                "gap": row.gap,
                "tie up to": row.allowed,
                "verdict": row.flip,
            }
            for rung in self.rungs
            for row in rung.answers.itertuples()
            if row.flip
        ]
        return pd.DataFrame(sorted(rows, key=lambda row: -row["gap"]))

    def worst_cases(self, count: int = 3) -> pd.DataFrame:
        """At each precision, the cases furthest above their floor in the forward pass, each where its KL is largest."""
        rows = []
        for rung in self.rungs:
            block = rung.rung.block("forward")
            if block is None or block.candidate is None:
                continue
            table, words = rung.positions["forward"], self.evidence.words
            sums = table.groupby("item")[["logits", "logits_floor"]].sum()
            for item, ratio in np.sqrt(sums["logits"] / sums["logits_floor"]).nlargest(count).items():
                row = table.loc[table["item"] == item, "kl"].idxmax()
                case, position = self.evidence.inputs.cases[item], table.at[row, "position"]
                end = len(case.ids) if self.evidence.inputs.task == "classifier" else position + 1
                names = dict(enumerate(case.options)) if case.decision else words
                rows.append(
                    {
                        "precision": rung.precision,
                        "case": case.id,
                        "times the floor": ratio,
                        "position": position,
                        "KL there": table.at[row, "kl"],
                        "after": "".join(case.pieces[:end][-2 * CONTEXT_TOKENS :]),
                        "candidate": names.get(block.candidate.top_ids[row, 0], ""),
                        "reference": names.get(block.reference.top_ids[row, 0], ""),
                    }
                )
        return pd.DataFrame(rows)

    def acceptance(self) -> pd.DataFrame:
        """The drafts of each pass that speculated, and their rates."""
        return pd.DataFrame(
            {"precision": rung.precision, "path": NAMES[block.mode], **rates(cycle_table(self.evidence, block))}
            for rung in self.rungs
            for block in rung.rung.blocks
            if block.mode != "stop" and any(item.drafted for item in block.items)
        )

    def bias(self) -> pd.DataFrame:
        """Every test of the sampled tokens. One finds a bias where `p_value < level`."""
        parts = {rung.precision: rung.sample.tests for rung in self.rungs if rung.sample}
        return pd.concat(parts, names=["precision"]).reset_index(0).reset_index(drop=True) if parts else pd.DataFrame()

    def speed_ups(self) -> pd.DataFrame:
        """At each draft depth, the time of plain decoding over that of speculation, with a 95% interval over cases."""
        return pd.DataFrame(
            {"depth": timing.depth, **_paired(timing.stock, timing.candidate)}
            for timing in self.evidence.timings
            if timing.depth is not None
        )

    def latency(self, kernels: bool = False) -> pd.DataFrame:
        """Median seconds, and the candidate's time over the stock path's with a 95% interval from the paired turns."""
        rows = []
        for timing in (each for each in self.evidence.timings if each.depth is None and each.of_kernel == kernels):
            seconds = {"stock": np.median(timing.stock), "candidate": np.median(timing.candidate)}
            rows.append({"work": timing.work, **seconds, **_paired(timing.candidate, timing.stock)})
        return pd.DataFrame(rows)


def _paired(numerators: list[float], denominators: list[float]) -> dict[str, float]:
    logs = np.log(np.divide(numerators, denominators))
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return dict(zip(("ratio", "low", "high"), np.exp(logs.mean() + np.array([0, -margin, margin])), strict=True))
