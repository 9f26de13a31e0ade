"""The options of `parity serve` and `parity bind`. It imports little, so that `--help` answers at once."""

from typing import Any


def add_commands(commands: Any) -> None:
    pass
