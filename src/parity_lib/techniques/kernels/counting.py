"""Jobs that count a candidate's kernels, whether or not its engine promised any."""

import sys
from dataclasses import dataclass
from functools import partial

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.engines.tilelang import launches
from parity_lib.runtime.runner import Addition, Load, Runner


@dataclass(frozen=True)
class Counting(Addition):
    def attach(self, runner: Runner, request: Load, inputs: Inputs) -> None:
        runner.kept[__name__] = runner.kernel_calls is not None
        runner.kernel_calls = runner.kernel_calls or launches.kernel_calls


def promised(runner: Runner) -> bool:
    return runner.kept[__name__]


def left_in_torch(runner: Runner, span: ScoringRequest) -> dict[str, list[str]]:
    """What torch still computes, in the forward pass of one case."""
    if "tilelang" not in sys.modules:
        return {}
    if runner.decide is not None:
        return launches.left_in_torch(partial(runner.decide, span.batch))
    return launches.left_in_torch(partial(runner.forward, span.ids, span.segments)) if runner.scores else {}
