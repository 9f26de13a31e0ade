"""The limits on a file's size and nesting, checked before anything walks its values."""

from typing import Any

from parity_lib.common.strict_yaml import MOST_DEPTH, TOO_DEEP

MOST_BYTES = 64 * 2**20


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return
        level = [part for each in level for part in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)
