"""Garbage collection in the command's process. Where the user's code runs, its finalizers need the last collection."""

import atexit
import gc
import sys

from parity_lib.common.defaults import GC_THRESHOLD

FRAMEWORKS = {"torch", "mlx", "jax"}
"""Their extension modules report at exit, as leaks, the objects that were not collected."""


def collect_rarely() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_last_collections)


def _skip_last_collections() -> None:
    """They would spend most of half a second on the libraries' own objects."""
    if FRAMEWORKS.isdisjoint(sys.modules):
        gc.freeze()
