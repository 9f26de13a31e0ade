"""How speculative decoding takes part in a run and in its verdict."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from parity_lib.common.errors import ParityError
from parity_lib.core.checks.analysis import Analysis
from parity_lib.core.checks.reading import Reading
from parity_lib.core.checks.result import Result
from parity_lib.core.checks.technique import Judging, Probed, Speed
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Evidence, PassComparison, Timing
from parity_lib.core.generation import Sampling
from parity_lib.core.passes import BATCH, FORWARD
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.core.verdicts import Check, Verdict
from parity_lib.runtime.checkpoint import TORCH
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.measurement import Measurement
from parity_lib.runtime.passes import Pass
from parity_lib.runtime.runner import Addition
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.runtime.technique import LiveTechnique
from parity_lib.techniques.sampling.evidence import SAMPLED
from parity_lib.techniques.speculative.checks import (
    check_drafts,
    draft_notes,
    not_checked,
    not_engaged,
    probe_stops,
    sources_of_forks,
    speculates,
)
from parity_lib.techniques.speculative.drafting import drafting_of, require_one_tokenizer
from parity_lib.techniques.speculative.evidence import DEPTH, DRAFTER, LOOP_IN_BATCH, NO_LOOP, PLAIN, STOP, TIMED_CASES
from parity_lib.techniques.speculative.parameters import SpeculativeParameters
from parity_lib.techniques.speculative.passes import forward_unless_driven, stop_in_a_block, without_drafts
from parity_lib.techniques.speculative.tables import (
    acceptance,
    acceptance_by_case,
    acceptance_by_position,
    paces,
    speed_ups,
)
from parity_lib.techniques.speculative.timing import time_depths
from parity_lib.workloads.cases import Workload


class SpeculativeDecoding(LiveTechnique):
    order = 30
    parameters, recorded = SpeculativeParameters, True
    passes = (PLAIN, STOP)
    slots = (DEPTH, TIMED_CASES)
    tables = (acceptance, acceptance_by_position, acceptance_by_case, paces, speed_ups)

    def prepare(self, workload: Workload, inputs: Inputs, settings: Settings) -> None:
        if inputs.task != "causal" and SpeculativeParameters.of(settings).speculates:
            raise ParityError(f'"{settings.model}" does not generate, so draft does not apply; drop it')
        drafting = None if parse_engine(settings.candidate).kind == "recording" else drafting_of(settings)
        if drafting and drafting.checkpoint:
            with open_worker(TORCH, "model") as worker:
                worker.apply(require_one_tokenizer, checkpoint_of(settings, "reference"), drafting.checkpoint)

    def plan(self, passes: list[Pass], settings: Settings) -> list[Pass]:
        """Its passes follow the greedy ones. A candidate may draft unasked, so they are always there."""
        if SpeculativeParameters.of(settings).speculative:
            passes = [forward_unless_driven() if each.spec == FORWARD else each for each in passes]
        sampled = [each for each in passes if each.spec.kind == "sampled"]
        return [*(each for each in passes if each not in sampled), without_drafts(), stop_in_a_block(), *sampled]

    def additions(self, settings: Settings) -> list[Addition]:
        drafting = drafting_of(settings)
        return [drafting] if drafting else []

    def sampling(self, greedy: Sampling, settings: Settings) -> Sampling:
        given = SpeculativeParameters.of(settings)
        return replace(greedy, depth=given.depth) if given.speculates else greedy

    def measure(self, measurement: Measurement) -> None:
        """Each pass that asked what plain decoding did is to have its bits."""
        if (plain := measurement.run.find(PLAIN.id)) is None:
            return
        for pass_ in measurement.comparison.passes:
            alike = pass_.spec.kind == "greedy" and pass_.spec.role == "compared" and pass_.spec.max_tokens is None
            if alike and [item.asked for item in pass_.items] == [item.asked for item in plain.items]:
                pass_.stock_items, pass_.own_plain = plain.items, True

    def time(self, evidence: Evidence, settings: Settings, usual: Callable[[], list[Timing]]) -> list[Timing]:
        given = SpeculativeParameters.of(evidence.settings)
        return ([] if given.speculative else usual()) + (time_depths(evidence, settings) if given.speculates else [])

    def took_part(self, evidence: Evidence) -> bool:
        return speculates(evidence)

    def read(self, evidence: Evidence, reading: Reading) -> None:
        details, passes = evidence.candidate.details, [each for one in evidence.comparisons for each in one.passes]
        reading.another_path_ran |= any(item.drafted for pass_ in passes for item in pass_.items)
        if DRAFTER in details:
            reading.qualify(f"with {details[DRAFTER]} drafting")
            reading.gaps[FORWARD.id] = None
        if details.get(LOOP_IN_BATCH) == NO_LOOP:
            reading.gaps[BATCH.id] = (
                "its speculation takes one prompt at a time, and parity's loop cannot stand in for it"
            )

    def annotate(self, analysis: Analysis) -> None:
        for pass_ in analysis.comparison.passes if speculates(analysis.evidence) else []:
            if (forks := analysis.forks.get(pass_.pass_id)) is not None:
                forks.insert(forks.columns.get_loc("gap"), "from", sources_of_forks(analysis, pass_))

    def checks_at(self, analysis: Analysis, passing: Verdict) -> list[Check]:
        found = check_drafts(analysis.evidence, analysis.comparison, passing)
        return [found] if found else []

    def probe(self, analysis: Analysis, pass_: PassComparison) -> Probed | None:
        if pass_.pass_id == SAMPLED.id and speculates(analysis.evidence):
            idle = not_engaged(analysis.evidence, pass_)
            return Probed([("inconclusive", idle)]) if idle else None
        return probe_stops(analysis, pass_) if pass_.pass_id == STOP.id else None

    def notes(self, judging: Judging) -> Iterator[str]:
        for first in judging.analyses[:1]:
            yield from draft_notes(judging.evidence)
            yield from not_checked(judging.evidence, first)

    def speed(self, result: Result, usual: list[Speed | str]) -> list[Speed | str]:
        """At the depth that was checked. The baseline is the stock path if the candidate has no plain decoding."""
        if (table := speed_ups(result)).empty:
            return usual
        distance = (table["depth"] - SpeculativeParameters.of(result.evidence.settings).depth).abs()
        row = table.loc[distance.idxmin()]
        timing = {"ratio": 1 / row["ratio"], "low": 1 / row["high"], "high": 1 / row["low"]}
        baseline = next(each.work for each in result.evidence.timings if DEPTH.of(each) is not None)
        return [*usual, Speed(baseline, {f"at draft depth {row['depth']:.0f}": timing})]


TECHNIQUE = SpeculativeDecoding()
