"""Plant faults and honest differences in a laya checkpoint, and show the verdict at each precision.

Usage: python benchmarks/laya_faults.py MODEL [LIMIT]
"""

import sys
from pathlib import Path

import parity_lib as parity
from parity_lib.common.wording import figure
from parity_lib.core.verdicts import worst

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import laya_plants as plants

HONEST = (plants.eager_attention, plants.unpadded)
FAULTS = (
    plants.padding_attended,
    plants.long_rows_cut,
    plants.type_ignored,
    plants.window_off_by_one,
    plants.wrong_epsilon,
    plants.actions_swapped,
)

model, limit = sys.argv[1], (sys.argv[2:] or [None])[0]
wrong = 0
for candidate in (*HONEST, *FAULTS):
    result = parity.check(model=model, candidate=candidate, workload="presets", limit=limit, device="cpu")
    wrong += not (result.passed if candidate in HONEST else result.verdict == "different")
    comparisons = [
        f"{comparison.precision} {worst(check.verdict for check in comparison.checks)} ({figure(comparison.ratio())})"
        for comparison in result.analyses
    ]
    print(f"{candidate.__name__:<20}{result.verdict:<14}{', '.join(comparisons)}", flush=True)
sys.exit(wrong > 0)
