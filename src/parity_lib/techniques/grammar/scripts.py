"""What a synthetic test consists of. The notebook's process holds these, and must not import xgrammar to do so."""

from collections.abc import Sequence
from dataclasses import dataclass

from parity_lib.techniques.grammar.evidence import Scenario

Output = list[int]


@dataclass(frozen=True)
class Request:
    """For each row, a prompt and the output that each call shows."""

    prompts: list[list[int]]
    outputs: list[list[Output]]


@dataclass(frozen=True)
class SyntheticTest:
    """Requests that one processor serves in turn. A row is a case and a grammar, or None if it is free."""

    trial: Scenario
    rows: Sequence[tuple[int, int | None]]
    requests: list[Request]
    extra_columns: int = 0
