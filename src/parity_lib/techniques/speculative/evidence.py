"""The passes and the timings that speculation adds. Its cycles are in each generation."""

from parity_lib.core.passes import PassSpec
from parity_lib.core.slots import Slot

PLAIN = PassSpec(id="plain", name="plain decoding", kind="greedy", role="baseline")
STOP = PassSpec(id="stop", name="stop tokens in a block", kind="greedy", role="probe", locates=False)

DEPTH = Slot[int | None]("depth", int | None)
"""On a timing against plain decoding, whose pairs are then the seconds a token for each of `TIMED_CASES`."""
TIMED_CASES = Slot[list[str]]("cases", list[str], list)
DRAFTER, LOOP_ALONE, LOOP_IN_BATCH, NO_LOOP = "drafter", "loop, alone", "loop, in a batch", "none"
"""Among the details of a candidate to which parity gave a drafter."""
