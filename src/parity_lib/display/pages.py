"""HTML for a notebook's cells. Every text passes through the template's escaping."""

import re
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from parity_lib.common.wording import figure

TEMPLATES = Path(__file__).parent / "templates"
MOST_ROWS = 12
LONGEST_NAME = 30
"""A text up to this length is kept on one line."""
FLOOR = "The floor is the error that rounding alone gives the reference's own code, measured on these same tokens."
QUOTED = ("after", "candidate", "reference", "then", "text")
UNSEEN = re.compile("[\x00-\x1f\x7f\u202a-\u202e\u2066-\u2069]")
"""Control characters, and those that would turn the text around them back to front."""


@cache
def _parts() -> Any:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True)
    return environment.get_template("parts.html.j2").module


@dataclass(repr=False)
class Table:
    """A DataFrame as a report shows it, with a sentence in its place if it is empty."""

    frame: pd.DataFrame
    if_empty: str = "None."
    most_rows: int | None = MOST_ROWS

    def __repr__(self) -> str:
        return self.frame.head(self.most_rows).to_string(index=False) if len(self.frame) else self.if_empty

    def _repr_html_(self) -> str:
        if self.frame.empty:
            return str(_parts().aside(self.if_empty))
        shown = self.frame.iloc[: self.most_rows]
        rows = [[_cell(column, value) for column, value in row.items()] for row in shown.to_dict("records")]
        caption = f"The first {len(shown)} of {len(self.frame):,} rows." if len(shown) < len(self.frame) else ""
        return str(_parts().table(list(shown), rows, caption))


@dataclass(repr=False)
class Code:
    """Lines to copy."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return str(_parts().code(self.text))


def _visible(text: str) -> str:
    return UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _cell(column: str, value: Any) -> tuple[str, str]:
    if isinstance(value, Real) and not isinstance(value, bool):
        return "number", f"{int(value):,}" if isinstance(value, Integral) else figure(float(value))
    text = _visible(str(value))
    styles = {"verdict": "badge"} | dict.fromkeys(QUOTED, "quoted")
    return styles.get(column, "name" if len(text) <= LONGEST_NAME else "text"), text


def pending_html() -> str:
    return str(_parts().banner("no verdict yet", "It appears here when the last cell has run."))


def verdict_html(
    verdict: str,
    sentence: str,
    causes: list[str],
    limits: list[str],
    checks: pd.DataFrame,
    notes: list[str],
    has_floor: bool,
) -> str:
    parts = _parts()
    head = parts.banner(verdict, sentence) + parts.causes([_visible(each) for each in causes]) + parts.limits(limits)
    head = str(head + (parts.aside(FLOOR) if has_floor else ""))
    return head + Table(checks, most_rows=None)._repr_html_() + str(parts.remarks(notes))


def nothing(sentence: str) -> Table:
    return Table(pd.DataFrame(), sentence)


SHOWN_DIGITS = 16
