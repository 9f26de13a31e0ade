"""Downloads from the model hub."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from parity_lib.common.errors import ParityError, needs_extra


class _SlowDownloads(tqdm):
    """Shows only if there is something to wait for, and as text: a widget would leave its state in a notebook."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(delay=2, leave=False, mininterval=1)
        super().__init__(*arguments, **options)

    def display(self, *arguments: Any, **options: Any) -> Any:
        return self.format_dict["elapsed"] > self.delay and super().display(*arguments, **options)


def hub_name(name: str) -> dict[str, Any]:
    """As the hub's library takes it."""
    repository, _, revision = name.partition("@")
    return {"repo_id": repository, "revision": revision or None}


@contextmanager
def from_the_hub(name: str) -> Iterator[Callable[..., Any]]:
    """The hub's `snapshot_download`. Whatever goes wrong becomes one message."""
    try:
        with warnings.catch_warnings(action="ignore"):  # in a notebook, it asks for the widgets that are not wanted
            from huggingface_hub import snapshot_download
    except ImportError:
        raise needs_extra("a hub model needs an engine", "torch") from None
    try:
        yield partial(snapshot_download, tqdm_class=_SlowDownloads)
    except ParityError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(" (Request ID")[0]
        raise ParityError(
            f'model "{name}" is not a folder, and the hub did not give it ({reason}); '
            "check the spelling, log in if the model is private, or give a folder as model"
        ) from None
