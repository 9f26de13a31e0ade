"""The evidence that a run would have given if its workload had ended earlier."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from parity_lib.arrays import Array
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import SCORING, Block, Evidence


def growing(evidence: Evidence) -> list[Evidence]:
    """The first case, the first 2, 4, 8 and so on, short of all. A cache's requests depend on each other."""
    if any(rung.reuse for rung in evidence.rungs):
        return []
    sizes = (2**power for power in range((len(evidence.inputs.cases) - 1).bit_length()))
    parts = (first_cases(evidence, size) for size in sizes)
    return [part for part in parts if all(rung.compared for rung in part.rungs)]


def first_cases(evidence: Evidence, count: int) -> Evidence:
    inputs = evidence.inputs.model_copy(update={"cases": evidence.inputs.cases[:count]})
    rungs = []
    for rung in evidence.rungs:
        blocks = [block for block in rung.blocks if any(item.case < count for item in block.items)]
        rungs.append(rung.model_copy(update={"blocks": [_cut(block, evidence.inputs, count) for block in blocks]}))
    names, found = {case.id for case in inputs.cases}, evidence.mismatches
    mismatches = found and {name: ids for name, ids in found.items() if name in names}
    return evidence.model_copy(update={"inputs": inputs, "rungs": rungs, "mismatches": mismatches, "diagnosis": None})


def tokens_run(evidence: Evidence) -> int:
    """Those that the candidate scored or generated, at one precision."""
    return sum(
        len(evidence.inputs.cases[item.case].ids) if block.mode in SCORING else len(item.targets)
        for block in evidence.rungs[0].blocks
        for item in block.items
    )


def _cut(block: Block, inputs: Inputs, count: int) -> Block:
    lengths = [len(inputs.positions(item.span(inputs))) for item in block.items]
    rows: Array = np.repeat([item.case < count for item in block.items], lengths)
    options = sum(len(inputs.options(case)) for case in range(count))

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and len(value):
            return value[:options] if name.endswith("option_logits") else value[rows]
        if isinstance(value, BaseModel):
            return value.model_copy(update=cut(name, dict(value)))
        if isinstance(value, dict):
            return {key: cut(key, each) for key, each in value.items()}
        if name.endswith("items") and value is not None:
            return [item for item in value if item.case < count]
        return value

    return cut("", block)
