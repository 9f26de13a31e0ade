"""One case, token by token: its text coloured by error, and what each side expects at each position."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

from parity_lib.common.wording import figure
from parity_lib.display.colours import channels
from parity_lib.display.pages import TEMPLATES, template, visible

ORANGE, BLUE = channels("candidate"), channels("stock")
BRIEFLY = 3
"""How many of a side's likeliest tokens a tooltip or a row lists."""
SIDES = ("reference", "candidate")


@dataclass(frozen=True)
class Choice:
    """A token, class or option, with each side's probability of it. NaN: that side did not list it."""

    text: str
    reference: float
    candidate: float
    generated: bool = False


@dataclass(frozen=True)
class Token:
    """One position. It has no choices if it was not scored."""

    position: int
    text: str
    error: float = math.nan
    """As a multiple of the noise floor. NaN if it was not measured, and infinite if the output is not finite."""
    choices: tuple[Choice, ...] = ()
    disagrees: bool = False
    """Whether the candidate's first choice is not the reference's."""
    faulty: bool = False
    """Whether its error is over the limit, or it generated a token that no near-tie explains."""
    remark: str = ""

    def likeliest(self, side: str) -> list[str]:
        known = [each for each in self.choices if not math.isnan(getattr(each, side))]
        ranked = sorted(known, key=lambda each: -getattr(each, side))[:BRIEFLY]
        listed = [f"{spelt(each.text)} {percent(getattr(each, side))}" for each in ranked]
        generated = [spelt(each.text) for each in self.choices if each.generated and side == "candidate"]
        return listed or generated or ["not shown"]

    @property
    def size(self) -> str:
        if math.isinf(self.error):
            return "NaN or infinity"
        return "error not measured" if math.isnan(self.error) else f"{figure(self.error)}×"

    @property
    def finding(self) -> str:
        error = f"error {self.size} the noise floor" if math.isfinite(self.error) else self.size
        return f"{error}; {self.remark}" if self.remark else error


@dataclass(frozen=True, repr=False)
class TokenView:
    """What `Result.read` returns. It displays in a notebook, prints as text, and `to_frame()` gives its numbers."""

    case: str
    path: str
    precision: str
    position: int
    """The one that is shown in full."""
    tokens: list[Token]
    """Those in the window."""
    length: int
    """Of the whole case, with what was generated."""
    limit: float
    predicts: str
    """What the choices at a position are choices of."""
    generated_from: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def focus(self) -> Token:
        return next(token for token in self.tokens if token.position == self.position)

    @property
    def scored(self) -> list[Token]:
        return [token for token in self.tokens if token.choices]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def place(self) -> str:
        """Where the focus is. A classifier or a decision model gives one output for all of its text."""
        return "Its output" if self.length == 1 else f"Position {self.position}, at “{spelt(self.focus.text)}”"

    @property
    def heading(self) -> str:
        first, last = self.tokens[0].position, self.tokens[-1].position
        part = f", positions {first} to {last} of {self.length:,}" if len(self.tokens) < self.length else ""
        return f'Case "{visible(self.case)}": {self.path} in {self.precision}{part}'

    def to_frame(self) -> pd.DataFrame:
        """A row for each choice at each scored position in the window.

        The columns are `position`, its `text`, its `error` as a multiple of the noise floor, the `choice`, its
        probability under the `reference` and the `candidate` (NaN if that side did not list it), and whether the
        candidate `generated` it.
        """
        rows = [
            (token.position, token.text, token.error, each.text, each.reference, each.candidate, each.generated)
            for token in self.scored
            for each in token.choices
        ]
        return pd.DataFrame(rows, columns=["position", "text", "error", "choice", *SIDES, "generated"])

    def shade(self, token: Token) -> str:
        """Blue up to the limit, and orange over it, deepening over the last decade below the window's largest error."""
        if not token.faulty:
            return "" if math.isnan(token.error) else f"rgba({BLUE},{0.06 + 0.24 * token.error / self.limit:.2f})"
        top = max([10 * self.limit, *(each.error for each in self.tokens if math.isfinite(each.error))])
        share = 1 + math.log10(token.error / top) if math.isfinite(token.error) else 1
        return f"rgba({ORANGE},{0.2 + 0.5 * max(share, 0):.2f})"

    def __repr__(self) -> str:
        text, inside = "", False
        for token in self.tokens:
            text += "" if token.faulty == inside else "⟦" if token.faulty else "⟧"
            text += ("▸" if token.position == self.generated_from else "") + visible(token.text)
            inside = token.faulty
        rows = [
            f"{percent(each.reference):>10} {percent(each.candidate):>10}  {spelt(each.text)}"
            + (" (generated)" if each.generated else "")
            for each in self.focus.choices
        ]
        legend = f"⟦…⟧ marks errors over the limit of {figure(self.limit)}× the noise floor."
        lines = [
            self.heading,
            self.text and text + ("⟧" if inside else ""),
            legend if self.text and any(token.faulty for token in self.tokens) else "",
            *map(visible, self.notes),
            f"{self.place}: {self.focus.finding}",
            f"{'reference':>10} {'candidate':>10}  {self.predicts}",
        ]
        return "\n".join([*filter(None, lines), *rows])

    def _repr_html_(self) -> str:
        return str(_template().render(view=self, orange=ORANGE, blue=BLUE))


def spelt(text: str) -> str:
    """A token on its own, where a space at either end would not be seen."""
    before, after = len(text) - len(text.lstrip(" ")), len(text.lstrip(" ")) - len(text.strip(" "))
    return "␣" * before + visible(text.strip(" ")) + "␣" * after if text else "(no text)"


def percent(probability: float) -> str:
    if math.isnan(probability):
        return "–"
    return "<0.01%" if probability < 1e-4 else f"{probability:.2%}"


@cache
def _template() -> Any:
    return template(TEMPLATES / "tokens.html.j2", visible=visible, spelt=spelt, percent=percent, figure=figure)
