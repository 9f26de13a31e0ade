"""Bit-for-bit equality with the stock path at the same precision."""

from parity_lib.checks.verdicts import Check, count
from parity_lib.evidence.records import SCORING, Block, Evidence, Item, Rung
from parity_lib.evidence.trace import ANY_STOP


def unequal_cases(block: Block, stop_ids: list[int]) -> list[int]:
    """The cases whose tokens, or whose logits where the candidate shows them, are not known to be the stock path's."""
    stock = {item.case: item for item in block.stock_items or []}

    def tokens(item: Item) -> list[int]:
        return [ANY_STOP if token in stop_ids else token for token in item.targets]

    def equal(item: Item, other: Item) -> bool:
        return item.ending != "overrun" and tokens(item) == tokens(other) and item.digest in (None, other.digest)

    return [item.case for item in block.items if item.case not in stock or not equal(item, stock[item.case])]


def same_bits(block: Block, stop_ids: list[int]) -> bool:
    return not unequal_cases(block, stop_ids)


def check_identical(evidence: Evidence, rung: Rung) -> Check:
    """The check that `require=identical` adds."""
    for block in rung.blocks:
        if unequal := unequal_cases(block, evidence.inputs.stop_ids):
            doing = "scoring" if block.mode in SCORING else "decoding"
            if block.stock_items is None:
                return Check("bit for bit", "inconclusive", "the reference has no generate to compare decoding with")
            reason = (
                f"require is identical, and in {doing} {len(unequal)} of {count(len(block.items), 'case')} differ from "
                f'the stock path in {rung.precision}, first "{evidence.inputs.cases[unequal[0]].id}"'
            )
            return Check("bit for bit", "different", reason)
    return Check("bit for bit", "identical", f"every output equals the stock path's in {rung.precision}")
