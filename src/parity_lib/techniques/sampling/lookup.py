"""Where prompt lookup drafts from."""

from collections.abc import Sequence

import numpy as np


def followers(ids: Sequence[int], longest: int = 3) -> list[int]:
    """The places after each earlier copy of the longest ending that has one."""
    row = np.asarray(ids)
    places = np.flatnonzero(row[:-1] == row[-1]) + 1
    for size in range(2, min(longest, len(row)) + 1):
        longer = places[(places >= size) & (row[places - size] == row[-size])]
        if not len(longer):
            break
        places = longer
    return places.tolist()
