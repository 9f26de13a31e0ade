"""A table as CSV in which no cell can be taken for a formula."""

import csv
import json
from numbers import Real
from typing import Any

import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def to_csv(table: pd.DataFrame) -> str:
    """Every text is quoted, so that it stays one cell where the separator is a semicolon. Numbers stay numbers."""
    return table.map(_cell).rename(columns=_cell).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, Real):
        return value
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")) else text
