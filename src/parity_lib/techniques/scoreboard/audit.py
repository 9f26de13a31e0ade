"""A scoreboard keeps no logits of its plants. Their verdicts are recomputed from the bounds that it keeps of each."""

from collections.abc import Iterator

from parity_lib.core.thresholds import Thresholds
from parity_lib.core.verdicts import is_pass
from parity_lib.techniques.scoreboard.evidence import Judged, Margin, Outcome, Scoreboard


def _views(outcome: Outcome, thresholds: Thresholds) -> Iterator[tuple[Judged, list[tuple[Margin, float]]]]:
    """Each verdict on a plant, with the bounds that it rests on and their limits."""
    bounds = [(margin, thresholds.ratio[precision]) for precision, margin in outcome.margins.items()]
    if outcome.parameters.get("budget") is not None:  # which limit held then depends on whose weights were known
        bounds = [(margin, max(limit, thresholds.lossy_ratio)) for margin, limit in bounds]
    if outcome.judged:
        yield outcome.judged, bounds
    if outcome.alone:
        yield outcome.alone, bounds[:1]


def _shown_different(bounds: list[tuple[Margin, float]]) -> bool:
    return any(margin.shown > limit for margin, limit in bounds)


def _needs_no_bound(judged: Judged) -> bool:
    """Equal bits need no bound, and nor do cases whose blocks were looked at again."""
    equal = any(check.verdict == "identical" and check.id != "token_ids" for check in judged.checks)
    return equal or any(check.id == "blocks_of_doubtful_cases" for check in judged.checks)


def contradictions(board: Scoreboard, thresholds: Thresholds) -> Iterator[str]:
    for outcome in board.planted:
        for judged, bounds in _views(outcome, thresholds):
            unproven = (
                is_pass(judged.verdict)
                and not _needs_no_bound(judged)
                and any(each.needs >= limit for each, limit in bounds)
            )
            blind = _shown_different(bounds) and judged.verdict != "different"
            if unproven or blind or judged.growth[-1][1] != judged.verdict:
                yield f'the verdict "{judged.verdict}" on {outcome.name} does not follow from its figures'


def unrecomputed(board: Scoreboard, thresholds: Thresholds) -> list[str]:
    """Such as a fault that shows in token ids or in a NaN."""
    names = [
        outcome.name
        for outcome in board.planted
        for judged, bounds in _views(outcome, thresholds)
        if judged.verdict == "different" and not _shown_different(bounds)
    ]
    listed = ", ".join(dict.fromkeys(names))
    return [f"the verdicts on {listed}, which no bound of the logit error decided"] if names else []
