"""What was seen of how the candidate ran, apart from its outputs."""

from parity_lib.checks.identity import same_bits
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.verdicts import Check
from parity_lib.evidence.records import SCORING, Evidence

NO_LOSS = 1e-12
"""In nats: the KL of a distribution from itself, as float64 computes it."""


def check_checkpoint(evidence: Evidence) -> Check | None:
    side = evidence.candidate
    if side.unloaded is None:
        return None
    reason = f"it was not seen to load {side.model}: {side.unloaded}; make the function load the model that it is given"
    return Check("checkpoint", "inconclusive", reason)


def check_crashes(analysis: RungAnalysis) -> list[Check]:
    return [
        Check(f"{analysis.names[mode]} ({analysis.precision})", "inconclusive", f"this pass crashed ({why})")
        for mode, why in analysis.rung.crashes.items()
    ]


def only_stock_seen(evidence: Evidence, analyses: list[RungAnalysis]) -> bool:
    """Whether a path that silently fell back on the stock code would have left the same evidence."""
    rungs = [analysis.rung for analysis in analyses]
    blocks = [block for rung in rungs for block in rung.compared]
    if evidence.server or not rungs or any(item.drafted for block in blocks for item in block.items):
        return False
    if any(rung.reuse or (rung.kernels and any(rung.kernels.calls.values())) for rung in rungs):
        return False
    if not all(rung.scores_as_stock for rung in rungs if rung.block("forward")):
        return False
    if any(rung.weights != "original" for rung in rungs):  # the stock path then decodes nothing to compare with
        last = rungs[-1].block("forward")
        return last is not None and (last.loss is None or last.loss.max() < NO_LOSS)
    return all(same_bits(block, evidence.inputs.stop_ids) for block in blocks if block.mode not in SCORING)
