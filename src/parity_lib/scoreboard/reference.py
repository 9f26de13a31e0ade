"""One reference for all plants."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parity_lib.collect.reference import Reference
from parity_lib.engines.base import Load
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Item, Mode
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.trace import Span
from parity_lib.precision import Precision
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings


class SharedReference(Reference):
    """It remembers its scores, and loads a model only for tokens that no earlier candidate ran."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        super().__init__(settings, inputs)
        self.scores: dict[tuple[Any, ...], Scores] = {}
        self.decoded: dict[tuple[Any, ...], dict[Mode, list[Item]]] = {}

    def serving(self, settings: Settings, inputs: Inputs) -> "SharedReference":
        self.settings, self.inputs = settings, inputs
        return self

    def _score(self, request: Load, spans: list[Span], label: str, against: list[Scores] | None = None) -> list[Scores]:
        keys = [(request, span, against and against[index].digest) for index, span in enumerate(spans)]
        if new := [index for index, key in enumerate(keys) if key not in self.scores]:
            baselines = against and [against[index] for index in new]
            found = super()._score(request, [spans[index] for index in new], label, baselines)
            self.scores |= {keys[index]: scores for index, scores in zip(new, found, strict=True)}
        return [self.scores[key] for key in keys]

    def decode(self, modes: Sequence[Mode], sampling: Sampling, dtype: Precision) -> dict[Mode, list[Item]]:
        key = (tuple(modes), sampling, dtype, tuple((case.decode, case.max_tokens) for case in self.inputs.cases))
        if key not in self.decoded:
            self.decoded[key] = super().decode(modes, sampling, dtype)
        return self.decoded[key]

    def whole_logits(self, spans: list[Span], precision: Precision) -> list[list[Scores]]:
        """Those of the stock path at this precision, and of float64."""
        requests = (self.request(precision), replace(self.request("float32"), reordering="float64"))
        return [self._score(request, spans, "whole logits, for the peers' rules") for request in requests]
