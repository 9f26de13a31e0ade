"""Reduce a forward pass to the figures that other tools' rules read. Unlike parity, they take the logits raw."""

from collections.abc import Iterable, Sequence

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.techniques.scoreboard.evidence import PeerFigures

POLYGRAPHY_TOLERANCE = 1e-5
PYTORCH_TOLERANCE = 1e-4
VLLM_TOP = 5


def peer_figures(cases: Iterable[Sequence[Array]]) -> PeerFigures:
    """For each case, the logits of the candidate, the stock path at its precision and float64. Errors are pooled."""
    finite = close = True
    beyond = other_top = wide = 0
    nmse, largest, squares, moments = 0.0, np.zeros(2), np.zeros(2), np.zeros(6)
    for candidate, stock, truth in cases:
        if not np.isfinite(candidate).all():
            finite = False
            continue
        error = np.abs(candidate - stock)
        beyond += int(np.count_nonzero(error > POLYGRAPHY_TOLERANCE * np.maximum(np.abs(stock), 1)))
        close = close and bool((error <= PYTORCH_TOLERANCE * (1 + np.abs(candidate))).all())
        forks = np.flatnonzero(candidate.argmax(axis=1) != stock.argmax(axis=1))
        other_top += len(forks)
        wide += any(_is_wide(candidate[row], stock[row]) for row in forks[:1])
        nmse = max(nmse, _squares(error[-1]) / _squares(stock[-1]))
        for path, logits in enumerate((candidate, stock)):
            off = np.abs(logits - truth)
            largest[path], squares[path] = max(largest[path], off.max()), squares[path] + _squares(off)
        x, y = candidate.ravel().astype(float), stock.ravel().astype(float)
        moments += [len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y]
    size = max(moments[0], 1)
    _, x, y, xx, yy, xy = moments / size
    spread = np.sqrt((xx - x * x) * (yy - y * y))
    return PeerFigures(
        finite=finite,
        beyond_tolerance=beyond,
        other_top=other_top,
        wide_forks=wide,
        nmse=nmse,
        pearson=(xy - x * y) / spread if spread > 0 else 0.0,
        close_to_stock=close,
        largest=(largest[0], largest[1]),
        rmse=tuple(np.sqrt(squares / size)),
    )


def _squares(values: Array) -> float:
    return float(np.square(values).sum(dtype=float))


def _is_wide(first: Array, second: Array) -> bool:
    ranks = ((one > one[other.argmax()]).sum() for one, other in ((first, second), (second, first)))
    return bool(max(ranks) >= VLLM_TOP)
