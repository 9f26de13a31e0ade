"""What lossy weights cost, against what the user allows."""

import pandas as pd

from parity_lib.checks.intervals import clustered_ratio
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.scores import score_objection
from parity_lib.checks.verdicts import Check, figure


def check_budget(analysis: RungAnalysis) -> Check | None:
    """None where the weights are the reference's. The candidate's logic is judged by the other checks."""
    rung, thresholds = analysis.rung, analysis.thresholds
    if rung.weights not in ("candidate", "unknown"):
        return None
    name, block = f"budget ({rung.precision})", rung.block("forward")
    if block is None or block.error is None:
        remedy = "the server must list alternatives" if analysis.evidence.server else "give the candidate logits(ids)"
        return Check(name, "inconclusive", f"the loss cannot be measured from tokens alone; {remedy}")

    loss = block.error.kl if block.loss is None else block.loss
    rows = pd.DataFrame({"loss": loss.astype(float), "n": 1})[block.told]
    cases = rows.groupby(analysis.positions["forward"]["group"]).sum()
    mean = float(rows["loss"].mean())
    low, high = clustered_ratio(cases["loss"].to_numpy(), cases["n"].to_numpy(), thresholds.confidence)
    if not rung.exact:
        low, high = low / thresholds.estimated_kl, high * thresholds.estimated_kl
    rounding = thresholds.ratio[rung.precision] ** 2 * float(block.floor.kl[block.told].mean())
    budget = analysis.evidence.parameters["budget"]

    cost = f"its mean KL from the original model is {figure(mean)} nats ({figure(low)} to {figure(high)})"
    stated = "no budget was stated for its quantized weights" if budget is None else f"the budget is {figure(budget)}"
    allowed = (budget or 0.0) + rounding
    if low > allowed:
        return Check(name, "different", f"{cost}, and {stated}")
    scores = score_objection(analysis, block, budget or 0.0)
    if scores and scores[0] == "different":
        return Check(name, *scores)
    if rung.altered:
        return Check(
            name,
            "inconclusive",
            f"its {rung.altered} is further from the original than quantization takes a tensor, and a budget does not "
            "cover that; if it was rescaled on purpose, give the rescaled checkpoint as model",
        )
    if high > allowed or len(cases) < thresholds.fewest_cases:
        return Check(name, "inconclusive", f"{cost}, and {stated}; more cases would narrow it")
    if scores:
        return Check(name, *scores)
    besides = f", besides {figure(rounding)} for rounding" if high > (budget or 0.0) else ""
    return Check(name, "equivalent", f"{cost}, and {stated}{besides}")
