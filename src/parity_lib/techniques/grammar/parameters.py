"""The parameters and thresholds of a grammar report."""

from typing import Any

from pydantic import field_validator

from parity_lib.common.errors import suggest
from parity_lib.core.fields import Text, Words
from parity_lib.core.thresholds import Thresholds
from parity_lib.techniques.grammar.evidence import OPTIONAL
from parity_lib.techniques.speculative.parameters import SpeculativeParameters

LIBRARIES = ("xgrammar", "jsonschema", "lark", "regex", "torch", "transformers")


class GrammarParameters(SpeculativeParameters):
    engine: Text = "auto"
    grammar: Text | dict[str, Any] | None = None
    skip: Words = []

    @field_validator("skip")
    @classmethod
    def _optional_scenarios(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in OPTIONAL:
                raise ValueError(f'"{name}" cannot be skipped; {suggest(name, OPTIONAL)}')
        return names


class GrammarThresholds(Thresholds):
    closed_logit: float = -5000.0
    """A logit at or under this is closed. Processors write minus infinity, the lowest number, or -10,000."""
    mask_rounding: float = 4.0
    """In units of the logits' rounding: how unevenly a processor may move open logits, and the width of a tie."""
