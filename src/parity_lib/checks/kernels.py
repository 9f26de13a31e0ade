"""Did the fast path run at all?"""

from collections import Counter

from parity_lib.checks.rung import NAMES
from parity_lib.checks.verdicts import Check, Verdict, count
from parity_lib.evidence.kernels import KernelUse
from parity_lib.evidence.records import Evidence, Rung


def check_kernels(evidence: Evidence, passing: Verdict) -> list[Check]:
    """A check that measures no distance from the reference gives `passing` when it finds nothing amiss."""
    checks = [_engaged(rung, bool(evidence.trials), passing) for rung in evidence.rungs]
    return [check for check in checks if check is not None]


def _engaged(rung: Rung, expected: bool, passing: Verdict) -> Check | None:
    if rung.kernels is None and not expected:
        return None
    name, use = f"kernels ran ({rung.precision})", rung.kernels or KernelUse(calls={})
    total = sum(map(Counter, use.calls.values()), Counter[str]())
    if not total:
        return Check(name, "inconclusive", "no kernel ran, so this says nothing about the fast path")
    if idle := [NAMES[block.mode] for block in rung.blocks if not use.calls.get(block.mode)]:
        return Check(name, "inconclusive", f"no kernel ran in {' or '.join(idle)}: the path falls back there")
    left = f"; torch still computes in {', '.join(use.left_in_torch)}" if use.left_in_torch else ""
    return Check(name, passing, f"{count(total.total(), 'call')} of {count(len(total), 'kernel')}{left}")
