"""Try the suspects on the reference, and fit the values of those that have one."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity_lib.common.arrays import Array
from parity_lib.common.progress import track
from parity_lib.runtime.weights.diffs import Value
from parity_lib.techniques.diagnosis.evidence import Change, SuspectTrial
from parity_lib.techniques.diagnosis.parameters import DiagnosisThresholds
from parity_lib.techniques.diagnosis.probes import Probe
from parity_lib.techniques.diagnosis.signatures import reproduces
from parity_lib.techniques.diagnosis.suspects import Suspect

MOST_STEPS, REFITS = 8, 4
LONGEST_STEP = math.log(8)
FAR = 100
FITTED = 3
"""How many suspects have their value fitted in one round."""
PROMISING = 0.03
"""The share of the error that a signature must follow for its value to be worth fitting."""
SETTLED = 0.05
"""A value that reproduces the candidate, and is known to within this share, ends the search."""
LOUD = 25.0
"""A signature whose square is this many times the error's and the floor's together is not in that error."""


def roundest(value: float, within: float) -> float:
    """The number with the fewest digits that is within this share of the value."""
    rounded = (float(f"{value:.{digits}e}") for digits in range(8))
    return next((each for each in rounded if abs(math.log(each / value)) <= within), value)


def too_loud(probe: Probe, changes: Sequence[Change]) -> bool:
    return np.square(probe.signature(changes)).sum() > LOUD * (np.square(probe.error).sum() + probe.floor.sum())


def smallest_step(suspect: Suspect) -> Change:
    assert suspect.step is not None and isinstance(suspect.change.own, int | float)
    return suspect.at(float(f"{suspect.change.own * suspect.step:.7g}"))


def fit_value(probe: Probe, suspect: Suspect, values: Iterable[Value], fixed: Sequence[Change] = ()) -> Change:
    """Secant steps in the logarithm of the value, each to the roundest number that the data allow."""
    own = float(suspect.change.own or 0)
    tried = {float(value or 0): probe.signature([*fixed, suspect.at(value)]) for value in values}
    tried[own] = probe.signature(fixed)

    def left(value: float) -> float:
        return float(np.square(probe.error - tried[value]).sum())

    best, latest, within = own, 0.0, 0.0
    for _ in range(MOST_STEPS):
        best = min(tried, key=left)
        near = min((value for value in tried if value != best), key=lambda value: abs(math.log(value / best)))
        near = near if latest in (0, best) else latest  # a step that went too far has the answer behind it
        slope, rest = (tried[near] - tried[best]) / math.log(near / best), probe.error - tried[best]
        if not (steepness := np.square(slope).sum()):
            break
        step = float((rest * slope).sum() / steepness)
        # Two standard errors, with each row as one observation.
        within = 2 * math.sqrt(np.square(rest - step * slope).sum() / steepness / probe.rows.sum())
        if probe.precision == "float32":  # no digit counts whose effect is under the floor
            within = max(within, math.sqrt(probe.floor.sum() / steepness))
        aim = best * math.exp(np.clip(step, -LONGEST_STEP, LONGEST_STEP))
        if near / best > FAR and 0 < (part := step / math.log(near / best)) < 1:
            aim, within = best + part * (near - best), SETTLED  # next to nothing, a value acts in proportion
        value = roundest(aim, min(within, 0.25))
        if value in tried:
            best = value if value != own and abs(math.log(value / best)) <= 2 * within else best
            break
        if latest and step**2 * steepness < PROMISING * left(best) and left(best) > left(own) / 2:
            break  # it accounts for little, and another step would add next to nothing
        tried[latest := value] = probe.signature([*fixed, suspect.at(value)])
    else:
        best = min(tried, key=left)
    if best == own:
        best = min((value for value in tried if value != own), key=left)
    return suspect.at(best, min(within, 1.0))


def refit(
    probe: Probe, changes: Sequence[Change], suspects: Mapping[str, Suspect], allowance: float = math.inf
) -> list[Change]:
    """Each value once more, beside the others."""
    changes = list(changes)
    for index, change in enumerate(changes):
        suspect = suspects.get(change.suspect)
        if suspect and suspect.step and probe.suspect_runner.spent + 2 * probe.cost <= allowance:
            there = replace(suspect, change=suspect.change.model_copy(update={"layer": change.layer}))
            changes[index] = fit_value(probe, there, [change.value], changes[:index] + changes[index + 1 :])
    return changes


def close(
    probe: Probe, trials: Iterable[SuspectTrial], thresholds: DiagnosisThresholds, slack: float = 1.0
) -> list[SuspectTrial]:
    """Those that reproduce the candidate, the closest first."""
    lineup = probe.lineup([])
    found = [trial for trial in trials if reproduces(lineup, trial, thresholds, slack)]
    return sorted(found, key=lambda trial: trial.left.sum())


@dataclass
class Search:
    """One round tries every suspect beside the changes that are `fixed` already."""

    probe: Probe
    quiet: Probe | None
    """Where the probe is long: a short case that passes, on which most suspects can be ruled out cheaply."""
    hints: dict[str, Value]
    """The candidate's loaded settings."""
    onset: int
    allowance: float
    thresholds: DiagnosisThresholds
    untried: set[str] = field(default_factory=set)

    def values(self, suspect: Suspect) -> list[Value]:
        own, hint = suspect.change.own, self.hints.get(suspect.setting or "")
        usual = [*suspect.values, *([self.onset] if suspect.onset and self.onset > 0 else [])]
        usual += [smallest_step(suspect).value] if suspect.step else []
        # A setting that the suspect cannot take, such as an activation that it does not know, is no hint.
        if hint in usual or (isinstance(hint, int | float) and hint > 0) or (hint and suspect.any_name):
            usual.insert(0, hint)
        return [value for value in dict.fromkeys(usual) if value != own or own is None]

    def round(self, suspects: Sequence[Suspect], fixed: Sequence[Change] = ()) -> list[SuspectTrial]:
        """Each suspect at its best value. Those with a value to fit come first, as the commonest faults have one."""
        probe, start = self.probe, self.probe.signature(fixed)
        fitted = [(each, self._trials(each, fixed)) for each in _tracked(each for each in suspects if each.step)]

        def follows(trials: list[SuspectTrial]) -> float:
            moves = (probe.signature(trial.changes) - start for trial in trials)
            return max((_share(probe.error - start, move) for move in moves), default=0.0)

        for suspect, trials in sorted(fitted, key=lambda entry: -follows(entry[1]))[:FITTED]:
            if follows(trials) >= PROMISING and self._affords(MOST_STEPS // 2, suspect):
                change = fit_value(probe, suspect, [trial.changes[-1].value for trial in trials], fixed)
                trials[:] = [probe.trial([*fixed, change])]
        tried = [trials for _, trials in fitted]
        # A value that runs off without bound may only mimic another suspect, as a huge RoPE scaling mimics no RoPE.
        settled = (trial for trials in tried for trial in trials if _settled(trial.changes[-1]))
        if not close(probe, settled, self.thresholds):
            tried += [self._trials(each, fixed) for each in _tracked(each for each in suspects if not each.step)]
        return [min(trials, key=lambda trial: trial.left.sum()) for trials in tried if trials]

    def second(
        self, first: SuspectTrial, others: Sequence[Suspect], suspects: Mapping[str, Suspect]
    ) -> list[SuspectTrial]:
        """Two faults at once, as when a loader drops a whole block of settings."""
        others = [each for each in others if each.change.suspect != first.changes[-1].suspect]
        pairs = sorted(self.round(others, first.changes), key=lambda trial: trial.left.sum())
        if not pairs or pairs[0].left.sum() > first.left.sum() / 2:
            return []
        changes = pairs[0].changes
        for _ in range(REFITS):  # each value is fitted beside the other's error, so a turn may gain only one digit
            before, changes = changes, refit(self.probe, changes, suspects, self.allowance)
            if [each.value for each in before] == [each.value for each in changes]:
                break
        return [self.probe.trial(changes)]

    def _trials(self, suspect: Suspect, fixed: Sequence[Change]) -> list[SuspectTrial]:
        changes = [suspect.at(value) for value in self.values(suspect)]
        if self.quiet is not None:
            changes = [each for each in changes if not too_loud(self.quiet, [*fixed, each])]
            changes = changes or ([smallest_step(suspect)] if suspect.step else [])  # its value may be nearer still
        return [self.probe.trial([*fixed, each]) for each in changes] if self._affords(len(changes), suspect) else []

    def _affords(self, trials: int, suspect: Suspect) -> bool:
        enough = self.probe.suspect_runner.spent + trials * self.probe.cost <= self.allowance
        self.untried |= set() if enough else {suspect.change.suspect}
        return enough


def _settled(change: Change) -> bool:
    if not change.within or change.within > SETTLED:
        return False
    return 1 / FAR < float(change.value or 0) / float(change.own or 1) < FAR


def _tracked(suspects: Iterable[Suspect]) -> Iterator[Suspect]:
    return track(list(suspects), "diagnosis: trying suspects")


def _share(error: Array, signature: Array) -> float:
    both = np.square(error).sum() * np.square(signature).sum()
    return float((error * signature).sum() ** 2 / both) if both else 0.0
