"""Gather every check of the evidence into one verdict."""

from parity_lib.checks.budget import check_budget
from parity_lib.checks.drafts import check_drafts, draft_notes, speculates
from parity_lib.checks.identity import check_identical
from parity_lib.checks.inputs import check_inputs, check_temperatures, input_notes
from parity_lib.checks.kernels import check_kernels
from parity_lib.checks.masks import judge_masks
from parity_lib.checks.precision import precision_notes, settle_precision
from parity_lib.checks.result import Result
from parity_lib.checks.reuse import check_reuse, reuse_notes
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.verdicts import Check, Verdict, count, figure, worst
from parity_lib.evidence.records import Evidence

WEIGHTS_NOTES = {
    "candidate": "The reference holds the candidate's dequantized weights, so only the budget check sees their loss.",
    "unknown": "The loss of the weights could not be told apart from the rest, so a fault could hide in the budget.",
    "rounded": "In float32 the reference holds the weights rounded as the candidate's checkpoint stores them.",
}


def judge(evidence: Evidence) -> Result:
    if evidence.masks is not None:
        return judge_masks(evidence)
    analyses, unclear = settle_precision([RungAnalysis(evidence, rung) for rung in evidence.rungs])
    found: list[Check | None] = [check_inputs(evidence), check_temperatures(evidence), unclear]
    for analysis in analyses:
        found += [*analysis.checks, check_budget(analysis)]
    if not analyses:
        found.append(
            Check("outputs", "inconclusive", "the two sides ran different token ids, so no number was compared")
        )
    elif evidence.parameters["require"] == "identical":
        found.append(check_identical(evidence, analyses[0].rung))
    checks = [check for check in found if check is not None]
    passing: Verdict = "identical" if worst(check.verdict for check in checks) == "identical" else "equivalent"
    for analysis in analyses:
        checks += [*filter(None, [check_drafts(evidence, analysis.rung, passing)]), *analysis.probes(passing)]
    checks += check_reuse(evidence, analyses, passing)
    checks += _unsampled(evidence, analyses)
    checks += check_kernels(evidence, passing)
    notes = [*_not_checked(evidence, analyses), *precision_notes(analyses), *evidence.notes, *input_notes(evidence)]
    return Result(
        evidence,
        worst(check.verdict for check in checks),
        _sentence(evidence, analyses, checks),
        checks,
        notes,
        analyses,
    )


def _unsampled(evidence: Evidence, analyses: list[RungAnalysis]) -> list[Check]:
    decoded = [each for each in analyses[:1] if "alone" in each.positions or each.rung.reuse]
    if not evidence.parameters.get("temperature") or all("sampled" in each.positions for each in decoded):
        return []
    reason = "no sample was judged: that takes a candidate that can sample, and a reference that is not a recording"
    return [Check("sampling", "inconclusive", f"{reason}; set temperature to 0 to check greedy decoding alone")]


def _speculation_notes(evidence: Evidence, first: RungAnalysis) -> list[str]:
    notes = draft_notes(evidence)
    if not speculates(evidence) or "alone" not in first.positions:
        return notes
    if "stop" not in first.positions:
        notes.append("Stop tokens inside an accepted block were not checked.")
    if not evidence.parameters.get("temperature"):
        notes.append("Sampling was not checked: temperature is 0.")
    looks_up = evidence.candidate.speculation and evidence.parameters["draft"] == "lookup"
    if first.sample is not None and not first.sample.knows_drafter and not looks_up:
        notes.append(
            "The drafter's distribution is not known, so a lean toward any drafter but prompt lookup could hide. "
            "Name the draft model in draft, or give the candidate draft_logits(ids)."
        )
    return notes


def _not_checked(evidence: Evidence, analyses: list[RungAnalysis]) -> list[str]:
    notes = [WEIGHTS_NOTES[whose] for whose in WEIGHTS_NOTES if any(whose == each.rung.weights for each in analyses)]
    notes += reuse_notes(analyses)
    for first in analyses[:1]:
        if "forward" not in first.positions and not (evidence.candidate.speculation or first.rung.reuse):
            notes.append("The forward pass and the questions were not checked: the candidate has no logits(ids).")
        if evidence.inputs.task == "causal" and "alone" not in first.positions and not first.rung.reuse:
            decodable = any(case.decode for case in evidence.inputs.cases)
            why = "the candidate has no generate" if decodable else "every case has decode set to false"
            notes.append(f"Decoding was not checked: {why}.")
        elif "batch" not in first.positions and not any(item.row for each in first.rung.blocks for item in each.items):
            why = "only one case is decoded" if evidence.inputs.task == "causal" else "each case is scored alone"
            if evidence.candidate.speculation.get("loop, in a batch") == "none":
                why = "its speculation takes one prompt at a time, and parity's loop cannot stand in for it"
            notes.append(f"Batches and their padding were not checked: {why}.")
        notes += _speculation_notes(evidence, first)
        if not first.rung.exact:
            notes.append(
                "A recording keeps no whole logits, so errors are estimated from its top tokens and sketches. "
                "The workload, dtype and max_tokens are those that it was made with."
            )
    if evidence.candidate.fingerprints["weights"] != evidence.reference.fingerprints["weights"]:
        notes.append(f"The candidate ran another checkpoint than the reference: {evidence.candidate.model}.")
    return notes


def _sentence(evidence: Evidence, analyses: list[RungAnalysis], checks: list[Check]) -> str:
    verdict = worst(check.verdict for check in checks)
    candidate, reference = evidence.candidate.engine, f"{evidence.reference.engine} on {evidence.reference.model}"
    if evidence.candidate.model != evidence.reference.model:
        candidate += f" on {evidence.candidate.model}"
    if drafter := evidence.candidate.speculation.get("drafter"):
        candidate += f", with {drafter} drafting,"
    if any(each.rung.reuse for each in analyses):
        candidate += ", with its cache,"
    sampled = sum(len(each.sample.table) for each in analyses if each.sample)
    unbiased = f" Its {count(sampled, 'sampled token')} show no bias." if sampled else ""
    deciding = next(check for check in checks if check.verdict == verdict)
    because = f"{deciding.name.capitalize()}: {deciding.reason}."
    if verdict == "different":
        return f"{candidate} does not give the answers of {reference}. {because}"
    if verdict == "inconclusive":
        return f"The evidence does not settle whether {candidate} matches {reference}. {because}"
    if verdict == "identical":
        precisions = " and ".join(each.precision for each in analyses)
        if any(block.own_plain for block in analyses[0].rung.blocks) and "forward" not in analyses[0].positions:
            reference = "its own plain decoding"
        if analyses[0].rung.reuse:
            reference = "its own recomputation"
        return f"{candidate} gives the answers of {reference} bit for bit, in {precisions}.{unbiased}"
    if budgets := [check for check in checks if check.name.startswith("budget")]:
        caveat = " A fault could hide in that budget." if any(each.lossy for each in analyses) else ""
        return f"{candidate} is within its budget of {reference}: {budgets[0].reason}.{caveat}{unbiased}"
    ratios = [(each.ratio(), each) for each in analyses]
    measured = [
        f"{figure(ratio)} times the floor in {each.precision} (limit {figure(each.limit)})"
        for ratio, each in ratios
        if ratio is not None
    ]
    support = f"its logit error is {' and '.join(measured)}" if measured else deciding.reason
    return f"{candidate} gives the answers of {reference}, within rounding: {support}.{unbiased}"
