"""Where two tokenizations of one text part."""

from collections.abc import Sequence
from dataclasses import dataclass

from parity_lib.core.generation import shared_length

SHOWN_TOKENS = 4


@dataclass(frozen=True)
class Parting:
    at: int
    expected: list[int]
    found: list[int]
    """Each side's first few tokens from there on."""


def parting(expected: Sequence[int], found: Sequence[int]) -> Parting:
    at = shared_length(expected, found)
    return Parting(at, list(expected[at : at + SHOWN_TOKENS]), list(found[at : at + SHOWN_TOKENS]))
