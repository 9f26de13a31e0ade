"""Bit-for-bit equality with the stock path at the same precision."""

from parity_lib.checks.verdicts import Check, count
from parity_lib.evidence.records import SCORING, Block, Evidence, Item, Rung
from parity_lib.evidence.trace import ANY_STOP
from parity_lib.sampling import shared_length


def first_fork(item: Item, other: Item, stop_ids: list[int]) -> int | None:
    """The first step at which two generations part. Which stop token ended them makes no difference."""
    ours, theirs = ([ANY_STOP if token in stop_ids else token for token in each.targets] for each in (item, other))
    return None if ours == theirs else shared_length(ours, theirs)


def baseline(block: Block) -> str:
    if block.mode == "warm":
        return "its own recomputation"
    return "its own plain decoding" if block.own_plain else "the stock path"


def unequal_cases(block: Block, stop_ids: list[int]) -> list[int]:
    """The cases whose tokens, or whose logits where the candidate shows them, are not known to be the stock path's."""
    stock = {item.key: item for item in block.stock_items or []}

    def equal(item: Item, other: Item) -> bool:
        # Log-probabilities have the same bits only if the same code normalised them.
        numbers = item.digest in (None, other.digest) and (not block.own_plain or item.logprobs == other.logprobs)
        return item.ending != "overrun" and first_fork(item, other, stop_ids) is None and numbers

    return [item.case for item in block.items if item.key not in stock or not equal(item, stock[item.key])]


def same_bits(block: Block, stop_ids: list[int]) -> bool:
    return not unequal_cases(block, stop_ids)


def check_identical(evidence: Evidence, rung: Rung) -> Check:
    """The check that `require=identical` adds."""
    for block in rung.compared:
        if unequal := unequal_cases(block, evidence.inputs.stop_ids):
            doing = "scoring" if block.mode in SCORING else "decoding"
            if block.stock_items is None and block.mode == "warm":
                reason = "not every warm request could be recomputed; give the candidate forget(), to empty its store"
                return Check("bit for bit", "inconclusive", reason)
            if block.stock_items is None:
                return Check("bit for bit", "inconclusive", "the reference has no generate to compare decoding with")
            total = count(len(block.items), "request" if block.mode == "warm" else "case")
            reason = (
                f"require is identical, and in {doing} {len(unequal)} of {total} differ from "
                f'{baseline(block)} in {rung.precision}, first "{evidence.inputs.cases[unequal[0]].id}"'
            )
            return Check("bit for bit", "different", reason)
    equalled = " or ".join(dict.fromkeys(f"{baseline(block)}'s" for block in rung.compared))
    return Check("bit for bit", "identical", f"every output equals {equalled} in {rung.precision}")
