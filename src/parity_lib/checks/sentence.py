"""The verdict in one plain sentence, with its key figure."""

from parity_lib.checks.observed import only_stock_seen
from parity_lib.checks.rung import RungAnalysis
from parity_lib.checks.server_notes import basis
from parity_lib.checks.verdicts import Check, because, count, figure, worst
from parity_lib.evidence.records import Evidence
from parity_lib.evidence.served import UNSTATED

NO_OTHER_PATH = ", but nothing shows that another path than the stock one ran"


def sentence(evidence: Evidence, analyses: list[RungAnalysis], checks: list[Check]) -> str:
    verdict = worst(check.verdict for check in checks)
    candidate, reference = evidence.candidate.engine, f"{evidence.reference.engine} on {evidence.reference.model}"
    if evidence.server:
        candidate += f', serving "{evidence.candidate.model}",' * (evidence.candidate.model != UNSTATED)
    elif evidence.candidate.model != evidence.reference.model:
        candidate += f" on {evidence.candidate.model}"
    if drafter := evidence.candidate.speculation.get("drafter"):
        candidate = f"{candidate.removesuffix(',')}, with {drafter} drafting,"
    if any(each.rung.reuse for each in analyses):
        candidate += ", with its cache,"
    sampled = sum(len(each.sample.table) for each in analyses if each.sample)
    unbiased = f" Its {count(sampled, 'sampled token')} show no bias." if sampled else ""
    deciding = next(check for check in checks if check.verdict == verdict)
    if verdict == "different":
        crashed = [each.names[mode] for each in analyses for mode in each.rung.crashes]
        also = f" It also crashed in these passes: {', '.join(crashed)}." if crashed else ""
        return f"{candidate} does not give the answers of {reference}. {because(checks)}{also}"
    if verdict == "inconclusive":
        return f"The evidence does not settle whether {candidate} matches {reference}. {because(checks)}"
    unseen = NO_OTHER_PATH if only_stock_seen(evidence, analyses) else ""
    if verdict == "identical":
        precisions = " and ".join(each.precision for each in analyses)
        if any(block.own_plain for block in analyses[0].rung.blocks) and "forward" not in analyses[0].positions:
            reference = "its own plain decoding"
        if analyses[0].rung.reuse:
            reference = "its own recomputation"
        return f"{candidate} gives the answers of {reference} bit for bit, in {precisions}{unseen}.{unbiased}"
    if budgets := [check for check in checks if check.name.startswith("budget")]:
        caveat = " A fault could hide in that budget." if any(each.lossy for each in analyses) else ""
        return f"{candidate} is within its budget of {reference}{unseen}: {budgets[0].reason}.{caveat}{unbiased}"
    ratios = [(each.ratio(), each) for each in analyses if not each.rung.other_code]
    measured = [
        f"{figure(ratio)} times the floor in {each.precision} (limit {figure(each.limit)})"
        for ratio, each in ratios
        if ratio is not None
    ]
    support = f"its logit error is {' and '.join(measured)}" if measured else deciding.reason
    if evidence.server and not measured:
        support = f"on {basis(evidence.server, analyses[0])}, no token is a defect"
    return f"{candidate} gives the answers of {reference}, within rounding{unseen}: {support}.{unbiased}"
