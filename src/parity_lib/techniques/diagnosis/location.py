"""Find the stages of the candidate that leave their own floor, and the modules inside them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.precision import Precision
from parity_lib.common.progress import track
from parity_lib.core.evidence.floor import is_honest, rounding_error
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.core.thresholds import Thresholds
from parity_lib.runtime.reference import Reference
from parity_lib.runtime.runner import Load, Weights
from parity_lib.techniques.diagnosis.activations import LAYER, LOGITS
from parity_lib.techniques.diagnosis.evidence import Activation, Location, pooled
from parity_lib.techniques.diagnosis.patching import Compared, count_layers, patch

LARGEST = 1e15
CHANGED_EXPERTS = 0.15
"""In 16 bits, the share of the positions at which rounding alone may send a token of one layer to another expert."""


def locate(
    reference: Reference,
    weights: Weights | None,
    span: ScoringRequest,
    hooks: Path,
    precision: Precision,
    case: str,
    mixture: bool,
) -> Location | None:
    """Whole layers decide, since an honest port may rescale or reorder what lies inside one."""
    (exact := hooks.with_name("exact")).mkdir()
    runs: list[list[dict[str, Compared]]] = []
    for request in track(_requests(reference, weights, precision), "diagnosis: each layer alone"):
        with reference.open(request) as (worker, _):
            count = worker.apply(count_layers)
            runs.append([worker.apply(patch, span, hooks, whole, exact, not runs) for whole in (True, False)])
    layers, inside = (_ratios(precision, *compared) for compared in zip(*runs, strict=True))
    stages = [
        "layers.0:in",
        *(f"layers.{layer}:out" for layer in range(count)),
        *([LOGITS] if LOGITS in layers else []),
    ]
    skipped = [layer for layer in range(count) if f"layers.{layer}:out" not in layers]
    if 2 * len(skipped) > count or not count or ("layers.0:in" not in layers and 0 not in skipped):
        return None
    layers = {"layers.0:in": np.zeros(1)} | {f"layers.{layer}:out": np.full(1, LARGEST) for layer in skipped} | layers
    trimmed, stage, found = CHANGED_EXPERTS * (mixture and precision != "float32"), 0, []
    for hook, ratios in inside.items():
        layer = LAYER.match(hook)
        stage = int(layer[1]) + 1 if layer else count + 1 if stage else 0
        # The edges of a stage say no more than the stage does.
        edge = hook == LOGITS or (layer is not None and layer[2] == ":")
        if not edge and (ratio := float(pooled(ratios, trimmed))) > Thresholds().ratio[precision]:
            found.append(
                Activation(stage=stage, module=runs[0][1][hook].module, entering=hook.endswith(":in"), ratio=ratio)
            )
    table = np.stack([np.broadcast_to(layers[hook], len(span.ids)) for hook in stages]).astype(np.float32)
    return Location(
        precision=precision, case=case, layers=count, ratios=table, skipped=skipped, trimmed=trimmed, hooks=found
    )


def _requests(reference: Reference, weights: Weights | None, precision: Precision) -> list[Load]:
    """The stock engine in float32, and then the two runs that give the floor."""
    exact = replace(reference.request("float32", weights), engine=reference.plain)
    stock = replace(exact, reordering="float64") if precision == "float32" else replace(exact, dtype=precision)
    return [exact, stock, replace(exact, dtype=precision, reordering="shifted")]


def _ratios(
    precision: Precision, errors: dict[str, Compared], stock: dict[str, Compared], shifted: dict[str, Compared]
) -> dict[str, Array]:
    """A floor is at least its median over the positions, and at least the cost of writing the values down."""
    ratios = {}
    for hook in (hook for hook in errors if hook in stock and hook in shifted):
        floor = np.maximum(stock[hook].error, rounding_error(1.0, precision) ** 2 * errors[hook].size)
        if is_honest(shifted[hook].error.mean(), floor.mean()):
            floor = np.maximum(floor, shifted[hook].error)
        floor = np.where(np.isfinite(floor) & (floor < 1e20), floor, 0)
        ratios[hook] = np.sqrt(errors[hook].error / np.maximum(floor, max(float(np.median(floor)), 1e-30))).clip(
            max=LARGEST
        )
    return ratios
