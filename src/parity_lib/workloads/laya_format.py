"""Questions as laya writes them: a `type`, `instructions` and `criteria`."""

import json
from typing import Any

from parity_lib.workloads.cases import Case

TYPES = {"choice": "choice", "score": "score", "yes_no": "noul"}
"""laya's name for each type."""


def laya_fields(definition: Any) -> dict[str, Any]:
    """The fields of a case, so that any model can be asked. laya checks the rest of the definition when it reads it."""
    if not isinstance(definition, dict) or not definition.get("instructions") or not definition.get("type"):
        raise ValueError('it needs a "type" and "instructions"')
    fields = {"type": definition["type"], "question": _text(definition["instructions"]), "laya": definition}
    if definition["type"] not in ("choice", "score"):
        return fields
    if not isinstance(definition.get("criteria"), dict | list):
        raise ValueError(f'a {definition["type"]} needs its options under "criteria"')
    return fields | {"options": [_text(option) for option in definition["criteria"]]}


def laya_definition(case: Case) -> dict[str, Any]:
    if case.laya is not None:
        return case.laya
    criteria = {} if case.kind == "yes_no" else {"criteria": case.choices}
    return {"type": TYPES[case.kind], "instructions": case.question} | criteria


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
