"""Whether a plant took effect. This compares bits and tokens, and does not ask the judge."""

from collections.abc import Iterator

from parity_lib.core.evidence.records import Recording, Run, SequenceOutput
from parity_lib.techniques.prefix_cache.evidence import REUSE


def effect_of(planted: Recording, control: Recording) -> str | None:
    """The first way in which its outputs are not its control's. Only what both ran is compared."""
    if planted.own and planted.own.differing:
        return f"other token ids in {len(planted.own.differing)} of {len(planted.inputs.cases)} cases"
    return next((words for run in planted.runs for words in changes(run, control)), None)


def changes(run: Run, control: Recording) -> Iterator[str]:
    """At one precision."""
    for other in control.runs:
        if other.asked == run.asked:
            yield from _changes(run, other)


def _changes(run: Run, control: Run) -> Iterator[str]:
    for output in run.passes:
        if (other := control.find(output.pass_id)) is None:
            continue
        pairs = list(zip(output.items, other.items, strict=False))
        changed = [what for pair in pairs if (what := _change(*pair))]
        if changed:
            yield f"{output.spec.name} ({run.asked}): other {changed[0]} in {len(changed)} of {len(pairs)}"
    if (ours := REUSE.of(run)) and (theirs := REUSE.of(control)):
        hits, others = (sum(request.cached or 0 for request in each.requests) for each in (ours, theirs))
        if hits != others:
            yield f"{hits:,} tokens came from its cache, and {others:,} from its control's"


def _change(item: SequenceOutput, other: SequenceOutput) -> str | None:
    if item.tokens != other.tokens or item.ending != other.ending:
        return "tokens"
    if item.digest and other.digest and item.digest != other.digest:
        return "logits"
    if item.logprobs != other.logprobs:
        return "log-probabilities"
    return "drafts" if item.cycles != other.cycles else None
