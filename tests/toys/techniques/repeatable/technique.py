"""A whole technique: a parameter, a threshold, a pass, its evidence, a check and a table."""

from collections.abc import Iterator

import pandas as pd

from parity_lib.common.arrays import to_float32
from parity_lib.common.fingerprints import fingerprint_array
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.result import Result
from parity_lib.core.fields import Natural
from parity_lib.core.passes import PassSpec
from parity_lib.core.settings import Settings
from parity_lib.core.slots import Slot
from parity_lib.core.thresholds import Thresholds
from parity_lib.core.verdicts import Check, Verdict
from parity_lib.runtime.candidate import Candidate
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.technique import LiveTechnique

REPEATED = PassSpec(id="repeated", name="repeated requests", kind="prefill", role="probe")
DIGESTS = Slot[list[str]]("digests", list[str], list)


class RepeatParameters(Settings):
    repeats: Natural = 0


class RepeatThresholds(Thresholds):
    fewest_repeats: int = 3


def digest(runner: Runner, ids: list[int]) -> str:
    """A job: it runs in the engine's process."""
    return fingerprint_array(to_float32(runner.forward(ids)))["sha256"]


def repeat(candidate: Candidate) -> None:
    ids, times = candidate.inputs.cases[0].ids, RepeatParameters.of(candidate.settings).repeats
    DIGESTS.put(candidate.run, [candidate.worker.apply(digest, ids) for _ in range(times)])


def repeats(result: Result) -> pd.DataFrame:
    rows = [(each.precision, found) for each in result.evidence.comparisons for found in DIGESTS.of(each)]
    return pd.DataFrame(rows, columns=["precision", "digest"])


class Repeatable(LiveTechnique):
    parameters, thresholds = RepeatParameters, RepeatThresholds
    passes, slots, tables = (REPEATED,), (DIGESTS,), (repeats,)

    def plan(self, passes: list[Pass], settings: Settings) -> list[Pass]:
        return [*passes, Pass(REPEATED, run=repeat)] if RepeatParameters.of(settings).repeats else passes

    def checks_at(self, analysis: Analysis, passing: Verdict) -> Iterator[Check]:
        if digests := DIGESTS.of(analysis.comparison):
            enough = len(digests) >= RepeatThresholds.of(analysis.thresholds).fewest_repeats
            verdict = "different" if len(set(digests)) > 1 else passing if enough else "inconclusive"
            yield Check("repeats", verdict, f"distinct outputs of {len(digests)} like requests: {len(set(digests))}")


TECHNIQUE = Repeatable()
