"""The constants that 16-bit rounding hides on ordinary inputs: epsilons, activations and RoPE frequencies.

They are measured and not read, so it does not matter what a port calls them, or whether it heeds its own config.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array, to_float32
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.runtime.function import module_of
from parity_lib.runtime.hooks import Hook, Named, hooked
from parity_lib.runtime.logits import span_logits
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.blocks import probes
from parity_lib.techniques.blocks.activations import floats
from parity_lib.techniques.blocks.evidence import Constant
from parity_lib.techniques.blocks.layout import Layout

EPSILONS_ALIKE, INPUTS_ALIKE, FREQUENCIES_ALIKE = 1.06, 1.25, 1.02
"""As factors: of the epsilon plus the square of the probe, of a norm's usual input, and of a frequency."""
MOST_ROWS, ROWS_ALIKE = 512, 0.02
LEAST_ANGLE = 3e-6
"""A table in float16 holds a smaller sine to less than that."""
KINDS: dict[type, str] = {float: "norm epsilon", str: "activation", tuple: "RoPE frequency"}
PROBES = (probes.epsilon, probes.activation, probes.frequencies_of_tables, probes.frequencies_of_rotation)


@dataclass(frozen=True)
class Measured:
    path: str
    layer: int | None
    value: Any
    """An epsilon, the name of an activation, or the frequencies in rising order."""
    width: int
    input_sizes: Array
    """Of each row that it was given. Some may be padding."""

    @property
    def input_size(self) -> float:
        return float(np.sqrt(np.square(self.input_sizes).mean()))


def measure_constants(runner: Runner, span: ScoringRequest) -> list[Measured]:
    """Of the modules that hold no matrix, in the order in which this sequence runs them."""
    layout, found, tried = Layout(module_of(runner)), list[Measured](), set[tuple[str, ...]]()

    def look(named: Named, given: list[Any], _output: Any) -> None:
        call = (
            named.path,
            *(each for each in given if isinstance(each, str)),
        )  # one module may serve two kinds of layer
        if call in tried or not floats(given):
            return
        tried.add(call)
        values = np.sum([to_float32(each) for each in floats(given) if each.shape == floats(given)[0].shape], axis=0)
        for probe in PROBES:
            with suppress(Exception), np.errstate(all="ignore"):  # a kernel may take no other input than its usual one
                if (value := probe(named.module, given)) is not None:
                    sizes = np.sqrt(np.square(values).mean(axis=-1)).ravel()[:MOST_ROWS]
                    found.append(Measured(named.path, layout.layer_of(named.path), value, values.shape[-1], sizes))
                    return

    after: dict[Named, Hook] = {each: partial(look, each) for each in layout.leaves if each.path not in layout.matrices}
    with hooked({}, after):
        span_logits(runner, span)
    return found


def differing(theirs: list[Measured], ours: list[Measured]) -> tuple[list[Constant], dict[str, int]]:
    """The candidate's constants that no such module of the reference has, and how many could be compared."""
    pairs = [(each, alike) for each in theirs if (alike := [own for own in ours if _stands_for(each, own)])]
    found = [[_difference(each, own) for own in alike] for each, alike in pairs]
    compared = {
        KINDS[kind]: sum(type(each.value) is kind for each, _ in pairs)
        for kind in dict.fromkeys(type(own.value) for own in ours)
    }
    return [*_first_input(theirs, ours), *(each[0] for each in found if all(each) and each[0])], compared


def _within(first: float, second: float, factor: float) -> bool:
    return first <= factor * second and second <= factor * first


def _stands_for(theirs: Measured, ours: Measured) -> bool:
    """A port may rescale a norm's input, and its epsilon with it; or its positions, and its frequencies with them."""
    if type(theirs.value) is not type(ours.value):
        return False
    if isinstance(theirs.value, tuple):
        return _within(theirs.value[-1], ours.value[-1], 1.25)
    same_place = theirs.layer == ours.layer
    if isinstance(theirs.value, str):
        return same_place
    return same_place and theirs.width == ours.width and _within(theirs.input_size, ours.input_size, INPUTS_ALIKE)


def _difference(theirs: Measured, ours: Measured) -> Constant | None:
    constant, value, own = partial(Constant, module=theirs.path, layer=theirs.layer), theirs.value, ours.value
    if isinstance(value, str):
        return None if value == own else constant(kind="activation", value=value, own=own)
    if isinstance(value, float):
        alike = _within(value + probes.SMALL**2, own + probes.SMALL**2, EPSILONS_ALIKE)
        return None if alike else constant(kind="norm epsilon", value=value, own=own)
    gaps = np.abs(np.log(np.divide.outer(np.add(value, LEAST_ANGLE), np.add(own, LEAST_ANGLE))))
    if max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) < np.log(FREQUENCIES_ALIKE):
        return None
    places = np.linspace(0, 1, len(own))
    paired = np.quantile(value, places, method="nearest")
    worst = np.abs(np.log(paired / own)).argmax()
    return constant(kind="RoPE frequency", value=paired[worst], own=own[worst])


def _first_input(theirs: list[Measured], ours: list[Measured]) -> Iterator[Constant]:
    """Only the first norm's input holds no earlier error. At another scale, the same epsilon is a different one."""
    found, own = (next((each for each in side if isinstance(each.value, float)), None) for side in (theirs, ours))
    if not (found and own and own.input_size and found.path.rpartition(".")[2] == own.path.rpartition(".")[2]):
        return
    scale, measurable = _scale(found.input_sizes, own.input_sizes), own.value > probes.SMALL**2 / 10
    if found.layer == own.layer and measurable and not _within(scale, 1, INPUTS_ALIKE) and not _difference(found, own):
        yield Constant(kind="input scale", module=found.path, layer=found.layer, value=scale, own=1.0)


def _scale(theirs: Array, ours: Array) -> float:
    """The factor under which the reference's rows lie in the candidate's, among any padding. 1 if there is none."""
    with np.errstate(all="ignore"):
        factors = [theirs[at : at + len(ours)] / ours for at in range(len(theirs) - len(ours) + 1)]
    found = (float(each.mean()) for each in factors if np.ptp(each) < ROWS_ALIKE * each.mean())
    return min(found, key=lambda each: abs(np.log(each)), default=1.0)
