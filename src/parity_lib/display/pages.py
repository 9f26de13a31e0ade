"""HTML for a notebook's cells. Every text passes through the template's escaping."""

import re
from collections.abc import Callable, Mapping, Sequence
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
SHOWN_DIGITS = 16
LONGEST_NAME = 24
"""A text up to this length is kept on one line."""
PHONE_CHARACTERS = 42
QUOTED = ("after", "candidate", "reference", "then", "text")
EDGE_SPACES = re.compile("^ +| +$")
NOT_APPLICABLE = "parity_not_applicable"
"""In the metadata of an output that a published report leaves out."""


def template(file: Path, **filters: Callable[..., str]) -> jinja2.Template:
    """It escapes every text, and may import the shared templates."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader([file.parent, TEMPLATES]), autoescape=True)
    environment.filters |= filters
    return environment.get_template(file.name)


@cache
def _parts() -> Any:
    return template(TEMPLATES / "parts.html.j2").module


@dataclass(repr=False)
class Table:
    """A DataFrame as a report shows it, with a sentence in its place if it is empty.

    That sentence says why the table does not apply, and a published report leaves it out, unless it `is_finding`.
    """

    frame: pd.DataFrame
    if_empty: str = "None."
    most_rows: int | None = MOST_ROWS
    is_finding: bool = False
    quoted: Sequence[str] = QUOTED
    """The columns that hold a model's text."""

    @property
    def applies(self) -> bool:
        return self.is_finding or not self.frame.empty

    def __repr__(self) -> str:
        return self.frame.head(self.most_rows).to_string(index=False) if len(self.frame) else self.if_empty

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, bool]]:
        return {}, {} if self.applies else {NOT_APPLICABLE: True}

    def _repr_html_(self) -> str:
        if self.frame.empty:
            return str((_parts().sentence if self.is_finding else _parts().aside)(self.if_empty))
        shown = self.frame.iloc[: self.most_rows]
        rows = [[self._cell(column, value) for column, value in row.items()] for row in shown.to_dict("records")]
        caption = f"The first {len(shown)} of {len(self.frame):,} rows." if len(shown) < len(self.frame) else ""
        header = [str(name) for name in shown]
        return str(_parts().table(header, rows, caption, _least_width(header, rows) > PHONE_CHARACTERS))

    def _cell(self, column: str, value: Any) -> tuple[str, str]:
        if pd.api.types.is_bool(value):
            return "name", "yes" if value else "no"
        if isinstance(value, Real):
            number = f"{int(value):,}" if isinstance(value, Integral) else figure(float(value))
            return "number", number.replace("nan", "NaN")
        text = "" if value is None else visible(str(value))
        if column in self.quoted:  # a token's leading space must outlast a viewer that drops styles
            return "quoted", EDGE_SPACES.sub(lambda match: "\u00a0" * len(match[0]), text)
        if column == "verdict":
            return "badge", text
        return "name" if len(text) <= LONGEST_NAME else "text", text


def _least_width(header: list[str], rows: list[list[tuple[str, str]]]) -> int:
    """In characters, with a column's padding."""
    words = [max(map(len, name.split()), default=0) for name in header]
    cells = [max(min(len(text), LONGEST_NAME) for _, text in column) for column in zip(*rows, strict=True)]
    return sum(max(pair) + 2 for pair in zip(words, cells, strict=True))


def nothing(sentence: str) -> Table:
    """Why a figure or a table does not apply."""
    return Table(pd.DataFrame(), sentence)


def remark(sentence: str) -> Table:
    """A sentence that stays in a published report."""
    return Table(pd.DataFrame(), sentence, is_finding=True)


@dataclass(repr=False)
class Code:
    """Lines to copy."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return str(_parts().code(self.text))


@dataclass(repr=False)
class Html:
    """A part of a page, and the plain text that stands for it."""

    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def visible(text: str) -> str:
    """With escapes for control characters, and for those that would turn the text around them back to front."""
    joiners = "\u200c\u200d"
    return "".join(each if each.isprintable() or each in joiners else ascii(each)[1:-1] for each in text)


def pending_html() -> str:
    return str(_parts().banner("no verdict yet", "It appears here when the last cell has run."))


def summary_html(verdict: str, sentence: str, causes: Sequence[str], facts: Mapping[str, str]) -> str:
    parts = _parts()
    return str(parts.banner(verdict, sentence) + parts.causes(list(map(visible, causes))) + parts.facts(facts))


def checks_html(checks: pd.DataFrame, notes: Sequence[str], has_floor: bool, folded: bool) -> str:
    counts = ", ".join(f"{number} {verdict}" for verdict, number in checks["verdict"].value_counts().items())
    table = Table(checks, most_rows=None)._repr_html_()
    return str(_parts().checks(f"All checks: {counts}", table, list(map(visible, notes)), has_floor, folded))


def verdict_html(
    verdict: str,
    sentence: str,
    causes: list[str],
    limits: list[str],
    checks: pd.DataFrame,
    notes: list[str],
    has_floor: bool,
) -> str:
    summary = summary_html(verdict, sentence, causes, {"Coverage": " ".join(limits)})
    return summary + checks_html(checks, notes, has_floor, folded=False)
