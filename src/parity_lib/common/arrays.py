"""numpy arrays from any framework's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def to_float32(array: Any) -> NDArray[np.float32]:
    """Convert a numpy, torch or MLX array. numpy has no bfloat16, so each framework widens its own."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().float().numpy()
    elif hasattr(array, "__array_namespace__") and not isinstance(array, np.ndarray | np.generic):
        array = array.astype(array.__array_namespace__().float32)
    return np.asarray(array, dtype=np.float32, order="C")
