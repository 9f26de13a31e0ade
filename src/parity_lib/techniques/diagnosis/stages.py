"""Which stages of the model leave their own floor."""

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.techniques.diagnosis.evidence import Activation, Location, pooled
from parity_lib.techniques.diagnosis.parameters import DiagnosisThresholds


def stage_ratios(location: Location) -> Array:
    return pooled(location.ratios, location.trimmed)


def _standing_out(ratios: Array, limit: float) -> Array:
    """Over the limit, and a third of the way to the worst on a log scale: beside a fault, rounding is no suspect."""
    return np.flatnonzero(ratios > limit * np.cbrt(np.clip(ratios.max(initial=0), limit, 1e6) / limit))


def failing_stages(location: Location, thresholds: DiagnosisThresholds) -> list[int]:
    if location.failing is not None:
        return location.failing
    return _standing_out(stage_ratios(location), thresholds.ratio[location.precision]).tolist()


def first_activation(location: Location, stage: int, thresholds: DiagnosisThresholds) -> Activation | None:
    hooks = [hook for hook in location.hooks if hook.stage == stage]
    found = _standing_out(np.array([hook.ratio for hook in hooks]), thresholds.ratio[location.precision])
    return hooks[found[0]] if len(found) else None


def stage_name(location: Location, stage: int) -> str:
    return "the embeddings" if stage == 0 else f"layer {stage - 1}" if stage <= location.layers else "the head"
