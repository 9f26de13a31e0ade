"""The blocks as a table."""

import numpy as np
import pandas as pd

from parity_lib.core.checks.result import Result
from parity_lib.techniques.blocks.checks import judged

COLUMNS = ["precision", "block", "layer", "the candidate's", "floor", "median", "off", "positions", "verdict"]


def blocks(result: Result) -> pd.DataFrame:
    """Each block's `floor` as a share of its output, its `median` error as a multiple of that, and at how many of its
    `positions` it is `off`, which is over the limit."""
    rows = []
    for each in judged(result.evidence):
        found, failing = each.blocks, {failure.block for failure in each.failing}
        for block, ratios, floor, usual in zip(found.blocks, found.ratios, found.floors, found.usual, strict=True):
            counts = int((ratios > each.limit).sum()), int((~np.isnan(ratios)).sum())
            verdict = "different" if block in failing else "equivalent"
            rows.append((each.precision, block.name, block.layer, block.theirs, floor, usual, *counts, verdict))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"layer": "Int64"})
