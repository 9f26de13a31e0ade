"""Which precision the candidate is judged at, and what that leaves unseen."""

import math

from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.verdicts import Check, figure, passes, worst
from parity_lib.precision import coarser


def settle_precision(analyses: list[RungAnalysis]) -> tuple[list[RungAnalysis], Check | None]:
    """The rungs that count, and an objection if the candidate is not running in what was asked for."""
    if not analyses:
        return analyses, None
    first, last = analyses[0], analyses[-1]
    asked, thresholds = first.rung.asked, first.thresholds
    # A server is judged at the precision of its cache without complaint: that is its honest error.
    if coarser((first.rung.outputs or asked) if first.evidence.server else first.precision, asked):
        reason = (
            f"dtype is {asked}, but the candidate's parameters or outputs are {first.precision}, so it was judged in "
            f"{first.precision}; set dtype to {first.precision}, or make the candidate honour it"
        )
        return analyses, Check("precision", "inconclusive", reason)
    if not last.rung.presumed:
        return analyses, None

    # It has one precision and hides its parameters. Its outputs are float32, but its arithmetic may not be.
    ratio = next((ratio for ratio in (first.ratio(), first.ratio("logprob")) if ratio is not None), math.inf)
    if first.lossy:
        return [first], None
    if ratio < thresholds.surely_finer or passes(worst(check.verdict for check in last.checks)):
        return [last], None
    reason = (
        f"its outputs are float32 whatever dtype says, and its error is more than float32 allows and {figure(ratio)} "
        f"times what {asked} costs; if it computes in {asked}, let the function take dtype and raise for float32"
    )
    return [first], Check("precision", "inconclusive", reason)


def precision_notes(analyses: list[RungAnalysis]) -> list[str]:
    if not analyses:
        return []
    first, notes = analyses[0], []
    asked, ratio = first.rung.asked, first.ratio()
    if coarser(asked, first.precision):
        notes.append(
            f"dtype is {asked}, but the candidate's parameters and outputs point to {first.precision}, so it was "
            "judged there. A path that mixes precisions should take dtype, and use float32 throughout when asked."
        )
    elif asked != "float32" and ratio is not None and ratio < first.thresholds.far_below and not first.lossy:
        notes.append(
            f"The error is only {figure(ratio)} times what {first.precision} costs the stock path, so the candidate "
            "probably does some of its arithmetic in a finer format."
        )
    if all(analysis.precision != "float32" for analysis in analyses) and not first.lossy:
        block = first.rung.blocks[0]
        floor = float(first.positions[block.mode]["kl_floor"][block.told].mean())
        if first.evidence.parameters["require"] != "identical" and not (
            first.evidence.server and block.rests_on_tokens
        ):
            notes.append(
                f"The candidate's logic was not checked in float32. A fault that adds less than "
                f"{figure((first.limit**2 - 1) * floor)} nats of mean KL could hide under {first.precision} rounding."
            )
    return notes
