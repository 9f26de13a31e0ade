"""Test a setting or a tensor that the candidate loaded otherwise: does the error fall once the reference has it?"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.precision import Precision
from parity_lib.faults.registry import suspects
from parity_lib.runtime import memory
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.weights.diffs import Value
from parity_lib.runtime.weights.loaded import take_tensors
from parity_lib.techniques.blocks.activations import Activations
from parity_lib.techniques.blocks.collect import Collected
from parity_lib.techniques.blocks.errors import Compared, candidate_errors
from parity_lib.techniques.blocks.evidence import Block, Leads
from parity_lib.techniques.blocks.measure import BlockMeasurement
from parity_lib.techniques.blocks.parameters import BlockThresholds

MOST_FALL, OWN_ROUNDING = 6.0, 4.0
SLIGHT = 0.02
"""No port rescales or rearranges a tensor by less than this share of its norm."""


def explained_by(leads: Leads, collected: Collected, measurement: BlockMeasurement) -> dict[str, tuple[str, float]]:
    """Nothing is tested on a streamed reference, whose weights cannot be changed."""
    slight = [each.name for each in leads.changed if (each.distance or 1) < SLIGHT]
    groups = {"tensors": slight, "far tensors": [each.name for each in leads.changed if each.name not in slight]}
    values = {name: theirs for name, (_, theirs) in leads.settings.items()}
    job = partial(
        _errors_with,
        seen=measurement.seen[0],
        merged=measurement.merged,
        folder=collected.folder,
        precision=measurement.precision,
    )
    jobs = {"settings": partial(job, values=values, tensors=[])} if values else {}
    jobs |= {kind: partial(job, values={}, tensors=names) for kind, names in groups.items() if names}
    explained = {}

    def keep(found: list[dict[Block, Compared]]) -> None:
        for kind, errors in zip(jobs, found, strict=True):
            falls = {
                block.name: _fall(measurement.error(0, block), each.error, measurement.floor(0, block))
                for block, each in errors.items()
                if block in measurement.errors[0] and block.name not in measurement.merged
            }
            if falls:
                explained[kind] = (best := max(falls, key=falls.__getitem__)), max(falls[best], 0) ** 0.5

    if jobs and not memory.shortage(measurement.reference.settings, measurement.exact):
        measurement.make([measurement.visit(measurement.exact, lambda: [*jobs.values()], keep)])
    return explained


def _fall(before: Array, after: Array, floor: Array) -> float:
    """No one position counts for much. A coarse block's floor may be far above this candidate's own rounding."""
    if np.median(floor) > BlockThresholds().coarse_floor ** 2:
        floor = np.minimum(floor, OWN_ROUNDING * np.nanmedian(after))
    return float(np.nan_to_num((before - after) / floor).clip(-MOST_FALL, MOST_FALL).mean())


def _errors_with(
    runner: Runner,
    seen: Activations,
    merged: frozenset[str],
    folder: Path,
    precision: Precision,
    values: dict[str, Value],
    tensors: list[str],
) -> dict[Block, Compared]:
    """Empty if the reference can take none of them."""
    with ExitStack() as stack:
        taken, left = take_tensors(runner.model, folder, tensors, stack, precision), dict(values)
        for entry in suspects().values() if values else ():
            if entry.knob and (value := left.get(entry.knob.setting or "")) and entry.takes(runner.model, value):
                stack.enter_context(entry.planted(runner.model, left.pop(str(entry.knob.setting))))
        return candidate_errors(runner, seen, merged) if taken or left != values else {}
