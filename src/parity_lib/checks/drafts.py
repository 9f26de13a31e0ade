"""Did speculation run at all, and how often were its drafts accepted? Every rate is defined here, once."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from parity_lib.checks.verdicts import Check, Verdict, count, figure
from parity_lib.evidence.cycles import cycles_of, has_gaps, prefilled
from parity_lib.evidence.records import Block, Evidence, Rung

COLUMNS = ["case", "item", "start", "drafted", "accepted", "rejected", "last", "tokens"]


def speculates(evidence: Evidence) -> bool:
    """Whether speculation was asked for, or the candidate shows it unasked. A server has a check of its own."""
    if evidence.server is not None:
        return False
    shown = (item.cycles for rung in evidence.rungs for block in rung.blocks for item in block.items)
    return bool(evidence.parameters.get("draft") or evidence.parameters.get("speculative") or any(shown))


def cycle_table(evidence: Evidence, block: Block | None) -> pd.DataFrame:
    """A row for each cycle. `tokens` is how many it added to the generation."""
    items = block.items if block else []
    start = prefilled(items)
    rows = [
        {"case": evidence.inputs.cases[item.case].id, "item": index, **asdict(cycle)}
        | {"tokens": int(np.clip(len(item.targets) - cycle.start, 0, cycle.accepted + 1))}
        for index, item in enumerate(items)
        for cycle in cycles_of(item, start)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def rates(cycles: pd.DataFrame) -> dict[str, float]:
    """A draft is *checked* if those before it in its block were accepted, and the generation had not ended."""
    accepted, rejected, drafted = (int(cycles[name].sum()) for name in ("accepted", "rejected", "drafted"))
    return {
        "cycles": len(cycles),
        "drafted": drafted,
        "accepted": accepted,
        "rejected": rejected,
        "acceptance": accepted / (accepted + rejected) if accepted + rejected else np.nan,
        "drafts kept": accepted / drafted if drafted else np.nan,
        "tokens per cycle": cycles["tokens"].sum() / len(cycles) if len(cycles) else np.nan,
    }


def by_position(cycles: pd.DataFrame) -> pd.DataFrame:
    """The acceptance of the first draft of a block, of the second given the first, and so on."""
    rows = []
    for position in range(1, int(cycles["drafted"].max()) + 1 if len(cycles) else 1):
        accepted = int((cycles["accepted"] >= position).sum())
        checked = accepted + int(((cycles["accepted"] == position - 1) & cycles["rejected"]).sum())
        rows += [(position, checked, accepted, accepted / checked)] if checked else []
    return pd.DataFrame(rows, columns=["position", "checked", "accepted", "acceptance"])


def not_engaged(evidence: Evidence, block: Block | None) -> str | None:
    """Why this pass says too little about speculation; None if drafts were both accepted and rejected."""
    if block is None:
        return "nothing was decoded, so no draft was made"
    if not any(item.cycles for item in block.items):
        return "it showed no cycles, so nothing says that it speculated; set draft, or return cycles in each Generation"
    for item in block.items:
        if item.ending != "overrun" and sum(max(kept, 1) for _, kept in (item.cycles or [])[:-1]) > len(item.targets):
            return (
                f'the cycles of case "{evidence.inputs.cases[item.case].id}" account for more than its '
                f"{count(len(item.targets), 'token')}; give each Generation the (drafted, accepted) of its own cycles"
            )
    cycles = cycle_table(evidence, block)
    drafts = count(int(cycles["drafted"].sum()), "draft")
    if not cycles["accepted"].any():
        return f"none of its {drafts} was accepted, so that path never ran; use a closer drafter, or more tokens"
    if not (cycles["rejected"] & ~cycles["last"]).any():
        return (
            f"none of its {drafts} was rejected with decoding to follow, so no rewind was put to the test; "
            "use a weaker drafter, or more tokens"
        )
    return None


def check_drafts(evidence: Evidence, rung: Rung, passing: Verdict) -> Check | None:
    if not speculates(evidence):
        return None
    name = f"drafts ({rung.precision})"
    if reason := not_engaged(evidence, rung.block("alone")):
        return Check(name, "inconclusive", reason)
    found = rates(cycle_table(evidence, rung.block("alone")))
    reason = (
        f"{found['accepted']:,} accepted and {found['rejected']:,} rejected when decoding alone, "
        f"for {figure(found['tokens per cycle'])} tokens a cycle"
    )
    if batch := rung.block("batch"):
        found = rates(cycle_table(evidence, batch))
        reason += f"; {found['accepted']:,} and {found['rejected']:,} in batches"
    return Check(name, passing, reason)


def draft_notes(evidence: Evidence) -> list[str]:
    notes, cross = [], evidence.parameters.get("cross")
    rungs = evidence.rungs[:1]
    for block in filter(None, (rung.block("alone") for rung in rungs)):
        if has_gaps(block.items):
            notes.append(
                "Its cycles leave out some of its tokens, so tokens per cycle is too high, and a fork may be put down "
                "to the wrong source; give (0, 0) for each pass that drafted nothing."
            )
        spans = [item.span(evidence.inputs) for item in block.items]
        if cross and not any(span.start < cross < len(span.ids) for span in spans):
            notes.append(
                f"No generation crossed position {cross:,}: the model's context is too short for that, or the answer "
                "to the padded prompt ended first. Set cross to another position."
            )
    for batch in filter(None, (rung.block("batch") for rung in rungs if speculates(evidence))):
        if not any(item.drafted for item in batch.items):
            notes.append("Speculation was not checked in a batch: the candidate showed no draft there.")
    return notes
