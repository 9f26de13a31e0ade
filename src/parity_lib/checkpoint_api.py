"""Proving a checkpoint: the last step, and all of the steps in one call."""

from typing import Any

from parity_lib.api import conclude
from parity_lib.checks.judge import judge
from parity_lib.checks.result import Result
from parity_lib.collect.conversion import inspect_checkpoint, measure_checkpoint, reload_checkpoint
from parity_lib.collect.diagnosis import diagnose
from parity_lib.collect.prepare import choose_workload, tokenize
from parity_lib.collect.subject import Subject, prepare_checkpoint
from parity_lib.evidence.records import Evidence
from parity_lib.privacy import public_name
from parity_lib.serving.files import MANIFEST, PROOFS
from parity_lib.serving.proving import grant, withdraw
from parity_lib.settings import Settings
from parity_lib.steps import step


@step
def settle_proof(subject: Subject, result: Result) -> str:
    """On a pass, write the manifest and the proof. Otherwise take back any earlier proof of the same thing."""
    what = f"{subject.runtime} in {subject.given.dtype}{' with MTP on' * subject.mtp}"
    name, given = public_name(subject.name), subject.given
    if result.verdict == "inconclusive" and (given.limit or given.only):
        return (
            f"The verdict is inconclusive on a part of the workload, so no proof was written for {name} or taken back."
        )
    if not result.passed:
        withdraw(subject.pins.folder, subject.runtime, given.dtype, subject.mtp)
        return f"The verdict is {result.verdict}, so {name} has no proof for {what}."
    lost = grant(subject.pins, result, subject.tuning, subject.gguf, "longrope" in str(subject.source.config))
    replaced = f" That replaces its proof for {lost.runtime} in {lost.precision}." if lost else ""
    return f"{name} is proven for {what}, by {MANIFEST} and {PROOFS[subject.mtp]}.{replaced}"


def prove(**parameters: Any) -> Result:
    """Export or take a checkpoint, judge it, and settle its proof. It takes the checkpoint notebook's parameters."""

    def gather(settings: Settings) -> Evidence:
        workload = choose_workload(settings)
        inputs = tokenize(workload, settings)
        subject = prepare_checkpoint(settings)
        evidence = measure_checkpoint(subject, inspect_checkpoint(subject), workload, inputs)
        reload_checkpoint(subject, evidence, workload)
        result = diagnose(judge(evidence), subject.settings)
        settle_proof(subject, result)
        return result.evidence

    return conclude(Settings(**{"candidate": "mlx", "workload": "quick", "max_tokens": 8} | parameters), gather)
