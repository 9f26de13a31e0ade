"""Do both sides turn the same text into the same tokens?"""

import json

from parity_lib.checks.verdicts import Check, count
from parity_lib.evidence.records import Evidence
from parity_lib.sampling import shared_length

SHOWN_TOKENS = 4


def check_inputs(evidence: Evidence) -> Check | None:
    """None where the candidate has no tokenizer to compare."""
    mismatches, cases = evidence.mismatches, evidence.inputs.cases
    if evidence.other_stop_ids and not mismatches:
        expected, found = evidence.other_stop_ids
        return Check(
            "token ids", "different", f"its checkpoint stops at the tokens {found}, and the reference's at {expected}"
        )
    if (segments := evidence.departures.segments) and not mismatches:
        return Check("token ids", "different", _other_segments(segments, len(cases)))
    if mismatches is None:
        return None
    if not mismatches:
        template = "" if evidence.same_template else ", though its chat template's text differs"
        if defaults := evidence.departures.defaults:
            template += f", once it is given the chat template's default for {' and '.join(defaults)}"
        reason = (
            f"its tokenizer has the same vocabulary and gives the same ids in {count(len(cases), 'case')}{template}"
        )
        return Check("token ids", "identical", reason)

    case, (expected, found) = min(mismatches.items(), key=lambda entry: len(entry[1][0]))
    at = shared_length(expected, found)
    how = "it renders the chat as another text" if renders_otherwise(evidence) else "its tokenizer gives other ids"
    reason = (
        f"{how} in {len(mismatches)} of {count(len(cases), 'case')}: from position {at} "
        f'of "{case}" it has {found[at : at + SHOWN_TOKENS]}, and the reference {expected[at : at + SHOWN_TOKENS]}'
    )
    if not evidence.same_template:
        reason += "; the chat templates differ"
    if all(evidence.inputs.disputed.get(name) == ids for name, (_, ids) in mismatches.items()):
        reason += (
            "; the candidate agrees with the checkpoint's tokenizer.json, so transformers may be the side at fault"
        )
    return Check("token ids", "different", reason)


def renders_otherwise(evidence: Evidence) -> bool:
    """Whether the template's text and the tokenizer are the reference's, and what the template is given is not."""
    return evidence.same_template and set(evidence.departures.rendered) >= set(evidence.mismatches or ())


def _other_segments(segments: dict[str, tuple[list[int], list[int]]], cases: int) -> str:
    case, pair = min(segments.items(), key=lambda entry: max(map(len, entry[1])))
    expected, found = (each or [0] * max(map(len, pair)) for each in pair)
    at = shared_length(expected, found)
    return (
        f"its tokenizer gives other token_type_ids in {len(segments)} of {count(cases, 'case')}: from position {at} "
        f'of "{case}" it has {found[at : at + SHOWN_TOKENS]}, and the reference {expected[at : at + SHOWN_TOKENS]}'
    )


def check_temperatures(evidence: Evidence) -> Check | None:
    """Equal logits give other probabilities under another temperature. None where there is nothing to object to."""
    if not evidence.other_temperatures:
        return None
    case, (expected, found) = next(iter(evidence.other_temperatures.items()))
    reason = (
        f"its predict scales the logits differently in {count(len(evidence.other_temperatures), 'case')}: "
        f'in "{case}" it divides them by {found}, and the reference by {expected}'
    )
    return Check("temperatures", "different", reason)


def input_notes(evidence: Evidence) -> list[str]:
    inputs, notes = evidence.inputs, list(evidence.inputs.notes)
    if inputs.has_grammars:
        notes.append('The cases\' "grammar", "regex" and "ebnf" were left aside: only the grammar notebook reads them.')
    if defaults := evidence.departures.defaults:
        notes.append(
            f"The candidate has another default for {' and '.join(defaults)} than the chat template, so left to "
            f"itself it renders other prompts. Both sides ran with {json.dumps(defaults)}, the template's own; "
            "set chat_template_kwargs to check another value."
        )
    if len(inputs.cases) < inputs.available:
        notes.append(f"limit kept {len(inputs.cases)} of the workload's {inputs.available:,} cases.")
    if evidence.mismatches is None and evidence.candidate.engine.partition("+")[0] not in ("torch", "tilelang"):
        notes.append(
            "Tokenization was not checked: the candidate has no tokenizer of its own, and ran the reference's ids."
        )
    if cut := {case.id: case.decision.dropped for case in inputs.cases if case.decision and case.decision.dropped}:
        most = max(cut, key=cut.__getitem__)
        notes.append(
            f"laya cut {len(cut)} of {count(len(inputs.cases), 'question')} to fit the checkpoint's limits, as its "
            f'predict does, and no path saw what was cut. "{most}" lost the most: {count(cut[most], "token")}.'
        )
    if inputs.disputed:
        notes.append(
            f'In {count(len(inputs.disputed), "case")} (first "{next(iter(inputs.disputed))}"), transformers tokenizes '
            "the text differently from the checkpoint's own tokenizer.json. Both sides ran transformers' ids."
        )
    return notes
