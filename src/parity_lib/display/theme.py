"""One look for every figure: the same colour for each path, and rounding noise as a band behind the data.

A figure is narrow, so that the one image can be read on a phone as well as on a desktop.
"""

import importlib
import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image

from parity_lib.display.colours import COLOURS as COLOURS

BAND = {"color": COLOURS["stock"], "alpha": 0.13, "linewidth": 0}
WIDTH, DPI, SHOWN_DPI = 5.0, 150, 108
FONT_POINTS = 10
TITLE_CHARACTERS, LEGEND_CHARACTERS, LABEL_CHARACTERS = 58, 66, 26
LINE_INCHES = 0.19
PALETTE_COLOURS = 128
SIZED = ("font.size", "axes.labelsize", "axes.titlesize", "xtick.labelsize", "ytick.labelsize", "legend.fontsize")
STYLE: Any = {
    **dict.fromkeys(SIZED, FONT_POINTS),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), ".15"),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "patch.edgecolor"), "white"),
    **dict.fromkeys(("axes.grid", "axes.axisbelow", "patch.force_edgecolor"), True),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    "axes.edgecolor": ".8",
    "grid.color": "#e8e8e8",
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "DejaVu Sans"],
    "lines.solid_capstyle": "round",
}


class _Seaborn:
    """Imported on first use: with scipy.stats it takes most of a second, and many reports draw nothing with it.

    A lazy module would not do, since whatever inspects `sys.modules`, as torch does, would load it.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("seaborn"), name)


sns = _Seaborn()


class Plot(Figure):
    """A figure that displays in a notebook without pyplot, and whose title stands for it as text."""

    def __repr__(self) -> str:
        return " ".join(self.get_suptitle().split())

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """With a palette, which takes a third of the bytes."""
        with mpl.rc_context(STYLE):
            canvas = FigureCanvasAgg(self)
            canvas.draw()
        image, file = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), io.BytesIO()
        image.quantize(PALETTE_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png")
        return file.getvalue(), {"width": round(self.get_figwidth() * SHOWN_DPI)}


@contextmanager
def panels(title: str, count: int, height: float, beside: bool = False, **options: Any) -> Iterator[tuple[Plot, Any]]:
    """A stack of panels, each `height` inches tall, under a title that states the finding and over one legend."""
    with mpl.rc_context(STYLE):
        plot, lines = Plot(dpi=DPI, layout="constrained"), textwrap.wrap(title, TITLE_CHARACTERS)
        plot.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=FONT_POINTS + 1, parse_math=False)
        axes = plot.subplots(*((1, count) if beside else (count, 1)), squeeze=False, **options).ravel()
        yield plot, axes
        for axis in (axis for panel in plot.axes for axis in (panel.xaxis, panel.yaxis)):
            if axis.get_scale() == "log":
                axis.set_major_locator(SpacedLogLocator())
                axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
                axis.set_minor_locator(NullLocator())
        text_lines = len(lines) + _one_legend(plot, axes)
        plot.set_size_inches(WIDTH, height * (1 if beside else count) + LINE_INCHES * (text_lines + 1))


def _one_legend(plot: Plot, axes: Sequence[Any]) -> int:
    """Returns its number of lines."""
    entries: dict[str, Any] = {}
    for panel in axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := panel.get_legend():  # seaborn gives each panel its own
            legend.remove()
    if not entries:
        return 0
    widths = [len(label) + 5 for label in entries]
    columns = len(entries) if sum(widths) <= LEGEND_CHARACTERS else max(1, LEGEND_CHARACTERS // max(widths))
    spacing = {"handlelength": 1.2, "handletextpad": 0.5, "columnspacing": 1.2, "labelspacing": 0.3, "borderpad": 0}
    plot.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, **spacing)
    return math.ceil(len(entries) / columns)


class SpacedLogLocator(LogLocator):
    """Ticks at 1, 2 and 5, or at every few powers of ten: as many as have room for their labels."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        axis: Any = self.axis
        low, high = sorted(math.log10(max(each, 1e-300)) for each in (vmin, vmax))
        across = axis.axis_name == "x"
        points = (axis.axes.bbox.width if across else axis.axes.bbox.height) * 72 / axis.figure.dpi
        powers = range(math.floor(low), math.ceil(high) + 1)
        widest = max(len(_tick(10.0**power)) for power in powers)
        decades = FONT_POINTS * (0.65 * widest + 0.8 if across else 1.6) * (high - low) / max(points, 1)
        step, multiples = max(math.ceil(decades), 1), (1, 2, 5) if decades <= math.log10(2) else (1,)
        return np.array([each * 10.0**power for power in powers if power % step == 0 for each in multiples])


def _tick(value: float) -> str:
    return f"{value:,g}" if 1e-3 <= value < 1e4 else f"{value:.0e}".replace("e+0", "e").replace("e-0", "e-")


def label_rows(panel: Any, labels: Sequence[str]) -> None:
    """Name the rows 0, 1, 2 and so on, from the top. A long name takes two lines."""
    wrapped = [textwrap.fill(label, LABEL_CHARACTERS, max_lines=2, placeholder="…") for label in labels]
    panel.set_yticks(range(len(labels)), wrapped, parse_math=False, linespacing=0.95)
    panel.set_ylim(len(labels) - 0.4, -0.6)


def rows_height(labels: Sequence[str]) -> float:
    """Of a panel with these rows, its title and its axis."""
    return 0.85 + len(labels) * (0.32 if max(map(len, labels)) > LABEL_CHARACTERS else LINE_INCHES)
