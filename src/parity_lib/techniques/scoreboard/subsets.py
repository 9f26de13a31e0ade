"""The evidence that a run would have given if its workload had ended earlier."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, PassComparison
from parity_lib.core.passes import PassSpec
from parity_lib.techniques.blocks.evidence import BLOCKS
from parity_lib.techniques.prefix_cache.evidence import REUSE


def growing(evidence: Evidence) -> list[Evidence]:
    """The first case, the first 2, 4, 8 and so on, short of all. A cache's requests depend on each other."""
    if any(REUSE.of(comparison) for comparison in evidence.comparisons):
        return []
    sizes = (2**power for power in range((len(evidence.inputs.cases) - 1).bit_length()))
    parts = (first_cases(without_blocks(evidence), size) for size in sizes)
    return [part for part in parts if all(comparison.compared for comparison in part.comparisons)]


def without_blocks(evidence: Evidence) -> Evidence:
    comparisons = [each.model_copy(update={BLOCKS.key: None}) for each in evidence.comparisons]
    return evidence.model_copy(update={"comparisons": comparisons})


def first_cases(evidence: Evidence, count: int) -> Evidence:
    inputs = evidence.inputs.model_copy(update={"cases": evidence.inputs.cases[:count], "added": []})
    comparisons = []
    for comparison in evidence.comparisons:
        passes = [pass_ for pass_ in comparison.passes if any(item.case < count for item in pass_.items)]
        comparisons.append(
            comparison.model_copy(update={"passes": [_cut(pass_, evidence.inputs, count) for pass_ in passes]})
        )
    names, found = {case.id for case in inputs.cases}, evidence.mismatches
    mismatches = found and {name: ids for name, ids in found.items() if name in names}
    return evidence.model_copy(
        update={"inputs": inputs, "comparisons": comparisons, "mismatches": mismatches, "diagnosis": None}
    )


def tokens_run(evidence: Evidence) -> int:
    """Those that the candidate scored or generated, at one precision."""
    return sum(
        len(evidence.inputs.case(item.case).ids) if pass_.spec.kind == "prefill" else len(item.targets)
        for pass_ in evidence.comparisons[0].passes
        for item in pass_.items
    )


def _cut(pass_: PassComparison, inputs: Inputs, count: int) -> PassComparison:
    lengths = [len(inputs.positions(item.span(inputs))) for item in pass_.items]
    rows: Array = np.repeat([item.case < count for item in pass_.items], lengths)
    options = sum(len(inputs.options(case)) for case in range(count))

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and len(value):
            return value[:options] if name.endswith("option_logits") else value[rows]
        if isinstance(value, BaseModel) and not isinstance(value, PassSpec):
            return value.model_copy(update=cut(name, dict(value)))
        if isinstance(value, dict):
            return {key: cut(key, each) for key, each in value.items()}
        if name.endswith("items") and value is not None:
            return [item for item in value if item.case < count]
        return value

    return cut("", pass_)
