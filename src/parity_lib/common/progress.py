"""Progress of long work: a bar in a notebook or a terminal, gone when the work ends."""

import html
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

HEADLESS = "PARITY_PROGRESS"
"""Set by `parity run` to "terminal" or "log": its kernel's stderr goes there, and is left out of the report."""

NOTEBOOK_INTERVAL = 0.25
LOG_INTERVAL = 20.0


def track(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield the items, and show how many are done."""
    target = os.environ.get(HEADLESS)
    if target is None and _in_kernel():
        return _in_notebook(items, label)
    if target == "terminal" or (target is None and sys.stderr.isatty()):
        return iter(tqdm(items, desc=label, leave=False, ncols=100))
    return _in_log(items, label)


def _in_kernel() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _in_notebook(items: Sequence[Item], label: str) -> Iterator[Item]:
    """A plain <progress> element: a widget would leave its state in the saved notebook."""
    from IPython.display import display

    handle, shown = display({"text/plain": ""}, raw=True, display_id=True), 0.0
    try:
        for done, item in enumerate(items):
            if time.monotonic() - shown > NOTEBOOK_INTERVAL:
                bar = f'<progress value="{done}" max="{len(items)}"></progress> {html.escape(label)}'
                handle.update({"text/html": f"{bar} {done}/{len(items)}"}, raw=True)
                shown = time.monotonic()
            yield item
    finally:
        handle.update({"text/plain": ""}, raw=True)


def _in_log(items: Sequence[Item], label: str) -> Iterator[Item]:
    shown = -LOG_INTERVAL
    for done, item in enumerate(items):
        if done == 0 or time.monotonic() - shown > LOG_INTERVAL:
            print(f"{label}: {done}/{len(items)}", file=sys.stderr, flush=True)
            shown = time.monotonic()
        yield item
