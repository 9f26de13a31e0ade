"""The floating-point formats that a path can run in."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Precision = Literal["float32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

EPSILON: dict[Precision, float] = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""The gap between 1 and the next number."""


def coarser(first: Precision, second: Precision) -> bool:
    return EPSILON[first] > EPSILON[second]


def coarsest(names: set[str]) -> Precision | None:
    """The coarsest of these dtype names. float64 counts as float32, the finest that is judged."""
    found = [precision for precision in PRECISIONS if precision in names]
    if found:
        return found[-1]
    return "float32" if "float64" in names else None


def precision_of_values(values: NDArray[np.float32]) -> Precision:
    """The coarsest format that holds all of these values, whatever type they were handed over in."""
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" if np.array_equal(values.astype(np.float16), values, equal_nan=True) else "float32"
