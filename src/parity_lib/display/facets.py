"""A figure that a notebook's cell draws itself, from a tidy table."""

import colorsys
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
from IPython.display import display
from matplotlib.colors import to_rgb

from parity_lib.display.pages import nothing
from parity_lib.display.theme import COLOURS, LABEL_CHARACTERS, panels


def facets(
    table: pd.DataFrame, title: str, by: str | None = None, height: float = 2.6, if_empty: str = "Nothing to draw."
) -> Iterator[tuple[Any, pd.DataFrame]]:
    """A panel and its rows for each value of the column `by`. The figure is shown when the loop ends.

    An empty table shows `if_empty` in a notebook, and nothing in a published report.
    """
    if table.empty:
        display(nothing(if_empty))
        return
    texts = table.select_dtypes(["object", "string"])
    table = table.assign(**{name: texts[name].map(_as_label) for name in texts})
    groups = [rows for _, rows in table.groupby(by, sort=False)] if by else [table]
    with panels(title, len(groups), height) as (plot, axes):
        yield from zip(axes, groups, strict=True)
    display(plot)


def timed_runs(panel: Any, rows: pd.DataFrame, by: str = "path") -> None:
    """For each value of the column `by`, a bar up to the median of `milliseconds`, and a dot for each run."""
    runs = rows.groupby(by, sort=False)["milliseconds"]
    for row, (name, times) in enumerate(runs):
        colour = COLOURS.get(str(name), COLOURS["candidate"])
        hue, lightness, saturation = colorsys.rgb_to_hls(*to_rgb(colour))
        panel.barh(row, times.median(), color=colorsys.hls_to_rgb(hue, lightness, 0.75 * saturation), alpha=0.3)
        panel.scatter(times, [row] * len(times), s=25, color=colour, linewidth=0, zorder=3)
    panel.set_yticks(range(len(runs)), rows[by].unique())
    panel.set(xlabel="milliseconds", ylim=(len(runs) - 0.5, -0.5))
    panel.yaxis.grid(False)


def _as_label(value: Any) -> Any:
    """matplotlib would read a pair of dollar signs as mathematics, and has few fonts. A long id takes more lines."""
    if not isinstance(value, str):
        return value
    value = re.sub(rf"\S{{{LABEL_CHARACTERS}}}(?=\S)", "\\g<0>\n", value)
    return "".join(each if ord(each) < 0x250 else "?" for each in value).replace("$", r"\$")
