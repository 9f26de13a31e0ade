"""Gather every check of the evidence into one verdict."""

from parity_lib.checks.budget import check_budget
from parity_lib.checks.causes import causes, check_signatures
from parity_lib.checks.conversion import check_conversion
from parity_lib.checks.drafts import check_drafts
from parity_lib.checks.identity import check_identical
from parity_lib.checks.inputs import check_inputs, check_temperatures
from parity_lib.checks.kernels import check_kernels
from parity_lib.checks.masks import judge_masks
from parity_lib.checks.notes import all_notes
from parity_lib.checks.observed import check_checkpoint, check_crashes
from parity_lib.checks.precision import check_floor, settle_precision
from parity_lib.checks.result import Result
from parity_lib.checks.reuse import check_reuse
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.scoreboard import judge_scoreboard
from parity_lib.checks.sentence import sentence
from parity_lib.checks.server import check_kv_cache, check_server
from parity_lib.checks.verdicts import Check, Verdict, worst
from parity_lib.evidence.records import Evidence
from parity_lib.steps import step


@step
def judge(evidence: Evidence) -> Result:
    if evidence.masks is not None:
        return judge_masks(evidence)
    if evidence.scoreboard is not None:
        return judge_scoreboard(evidence)
    analyses, unclear = settle_precision([RungAnalysis(evidence, rung) for rung in evidence.rungs])
    unclear = check_kv_cache(evidence) or unclear
    found: list[Check | None] = [
        check_inputs(evidence),
        check_temperatures(evidence),
        check_checkpoint(evidence),
        unclear,
    ]
    found += check_server(evidence, analyses)
    for analysis in analyses:
        found += [*check_crashes(analysis), *analysis.checks, check_budget(analysis)]
    if evidence.conversion and evidence.conversion.failure:
        found.append(Check("outputs", "inconclusive", f"it could not be run ({evidence.conversion.failure})"))
    elif not analyses:
        found.append(
            Check("outputs", "inconclusive", "the two sides ran different token ids, so no number was compared")
        )
    elif evidence.parameters["require"] == "identical":
        found.append(check_identical(evidence, analyses[0].rung))
    checks = [check for check in found if check is not None]
    checks += check_floor(analyses, checks)
    passing: Verdict = "identical" if worst(check.verdict for check in checks) == "identical" else "equivalent"
    for analysis in analyses:
        checks += [*filter(None, [check_drafts(evidence, analysis.rung, passing)]), *analysis.probes(passing)]
    checks += [] if evidence.server else check_reuse(evidence, analyses, passing)
    checks += _unsampled(evidence, analyses)
    checks += check_kernels(evidence, passing)
    checks += check_conversion(evidence, passing, checks)
    checks += check_signatures(evidence, analyses, passing)
    return Result(
        evidence,
        worst(check.verdict for check in checks),
        sentence(evidence, analyses, checks),
        checks,
        all_notes(evidence, analyses),
        analyses,
        causes(evidence, analyses, checks),
    )


def _unsampled(evidence: Evidence, analyses: list[RungAnalysis]) -> list[Check]:
    decoded = [each for each in analyses[:1] if "alone" in each.positions or each.rung.reuse]
    if not evidence.parameters.get("temperature") or all("sampled" in each.positions for each in decoded):
        return []
    reason = "no sample was judged: that takes a candidate that can sample, and a reference that is not a recording"
    return [Check("sampling", "inconclusive", f"{reason}; set temperature to 0 to check greedy decoding alone")]
