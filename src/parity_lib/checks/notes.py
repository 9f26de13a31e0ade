"""What was not checked, and what else a reader should know beside the verdict."""

from parity_lib.checks.causes import diagnosis_notes
from parity_lib.checks.conversion import conversion_notes
from parity_lib.checks.drafts import draft_notes, speculates
from parity_lib.checks.inputs import input_notes
from parity_lib.checks.precision import precision_notes
from parity_lib.checks.reuse import reuse_notes
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.server_notes import server_notes
from parity_lib.evidence.records import Evidence

WEIGHTS_NOTES = {
    "candidate": "The reference holds the candidate's dequantized weights, so only the budget check sees their loss.",
    "unknown": "The loss of the weights could not be told apart from the rest, so a fault could hide in the budget.",
    "rounded": "In float32 the reference holds the weights rounded as the candidate's checkpoint stores them.",
}


def all_notes(evidence: Evidence, analyses: list[RungAnalysis]) -> list[str]:
    if evidence.imported:
        return [*evidence.notes, *precision_notes(analyses)]
    return [
        *_not_checked(evidence, analyses),
        *precision_notes(analyses),
        *conversion_notes(evidence),
        *diagnosis_notes(evidence),
        *evidence.notes,
        *(note for note in input_notes(evidence) if not (evidence.server and note.startswith("Tokenization"))),
    ]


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
    if evidence.server is not None:
        return [*server_notes(evidence, evidence.server, analyses[0]), *notes]
    notes += reuse_notes(analyses)
    for first in analyses[:1]:
        tried = first.positions.keys() | first.rung.crashes.keys()
        if "forward" not in tried and not (evidence.candidate.speculation or first.rung.reuse):
            notes.append("The forward pass and the questions were not checked: the candidate has no logits(ids).")
        if evidence.inputs.task == "causal" and not tried & {"alone", "warm"} and not first.rung.reuse:
            decodable = any(case.decode for case in evidence.inputs.cases)
            why = "the candidate has no generate" if decodable else "every case has decode set to false"
            notes.append(f"Decoding was not checked: {why}.")
        elif "batch" not in tried and not any(item.row for each in first.rung.blocks for item in each.items):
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
    other = evidence.candidate.fingerprints["weights"] != evidence.reference.fingerprints["weights"]
    if other and evidence.candidate.unloaded is None:
        notes.append(f"The candidate ran another checkpoint than the reference: {evidence.candidate.model}.")
    return notes
