"""A result in the layout of laya's own parity benchmark."""

import json
from typing import Any

import pandas as pd

from parity_lib.core.checks.result import Result
from parity_lib.engines.laya.json_import import STOCK_KEYS
from parity_lib.workloads.laya_format import TYPES


def laya_json(result: Result) -> bytes:
    """At the first precision that was judged. `fast` is the candidate, and a value that is not finite is null."""
    evidence, comparison = result.evidence, result.analyses[0]
    answers = comparison.answers.assign(kind=comparison.answers["kind"].map(TYPES))
    document = {
        "model": evidence.settings.model,
        "subfolder": evidence.settings.subfolder,
        "gpu": evidence.candidate.device,
        "torch": evidence.candidate.environment.get("torch"),
        "dtype": f"torch.{comparison.precision}",
        "summary": {kind: _summary(table) for kind, table in answers.groupby("kind")},
        "cases": [_case(row, STOCK_KEYS[comparison.precision]) for row in answers.itertuples()],
    }
    finite = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return f"{json.dumps(finite, indent=1, ensure_ascii=False)}\n".encode()


def _summary(answers: pd.DataFrame) -> dict[str, float]:
    return {
        "n": len(answers),
        "d_fast_stock": float(answers["candidate_vs_stock"].max(skipna=False)),
        "d_fast_fp32": float(answers["candidate_vs_reference"].max(skipna=False)),
        "d_stock_fp32": float(answers["stock_vs_reference"].max(skipna=False)),
        "agree_fast_stock": _agreeing(answers, "stock"),
        "agree_fast_fp32": _agreeing(answers, "reference"),
    }


def _agreeing(answers: pd.DataFrame, other: str) -> int:
    same = answers["candidate_answer"] == answers[f"{other}_answer"]
    return int((same & answers[f"candidate_vs_{other}"].notna()).sum())


def _case(row: Any, stock: str) -> dict[str, Any]:
    state, _, question = row.case.rpartition("/") if "/" in row.case else (row.case, "", row.question)
    return {
        "state": state,
        "question": question,
        "type": row.kind,
        "k": len(row.choices),
        "p_fp32": row.p_reference,
        stock: row.p_stock,
        "p_fast": row.p_candidate,
    }
