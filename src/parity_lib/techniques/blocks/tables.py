"""The blocks as a table."""

import numpy as np
import pandas as pd

from parity_lib.core.checks.result import Result
from parity_lib.techniques.blocks.checks import judged

COLUMNS = ["precision", "block", "layer", "the candidate's", "floor", "median", "off", "positions", "verdict"]


def blocks(result: Result) -> pd.DataFrame:
    """A row for each block (a norm, an attention, an MLP) at each `precision`, given the candidate's own input.

    `block`, `layer`     Its name in the reference, and the number of its layer.
    `the candidate's`    The module that it was paired with.
    `floor`              Its noise floor, as a share of its output.
    `median`             Its median error, as a multiple of that floor.
    `off`, `positions`   At how many positions it is over the limit, and at how many it was compared.
    `verdict`            "equivalent" or "different".

    Where every block passes, a part of the floor may have sufficed. `floor` is then a lower bound.
    """
    rows = []
    for each in judged(result.evidence):
        found, failing = each.blocks, {failure.block for failure in each.failing}
        for block, ratios, floor, usual in zip(found.blocks, found.ratios, found.floors, found.usual, strict=True):
            counts = int((ratios > each.limit).sum()), int((~np.isnan(ratios)).sum())
            verdict = "different" if block in failing else "equivalent"
            rows.append((each.precision, block.name, block.layer, block.theirs, floor, usual, *counts, verdict))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"layer": "Int64"})
