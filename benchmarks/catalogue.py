"""Plant each known fault and honest difference in a real model, and see whether the verdict is the right one.

Usage: python benchmarks/catalogue.py [--model MODEL] [--dtype DTYPE] [NAME ...]
A fault is given as file.py:function. Settings that an entry does not name are the torch notebook's.
"""

import argparse
import sys
from pathlib import Path

import parity_lib as parity
from parity_lib.checks.verdicts import figure, worst
from parity_lib.settings import DEFAULT_MODEL

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS))

import plants  # noqa: E402

ON_KERNELS = {"candidate": "tilelang", "workload": "quick"}
MODERNBERT = {"model": "answerdotai/ModernBERT-base"}


def in_a_kernel(fault):
    return ON_KERNELS | {"candidate": f"{TESTS / 'kernel_plants.py'}:{fault}"}


# name: (whether it should pass, the parameters that it needs)
CATALOGUE = (
    dict.fromkeys(plants.HONEST, (True, {}))
    | dict.fromkeys(plants.FAULTS, (False, {}))
    | {
        "float16_overflow": (False, {"dtype": "float16"}),
        "patches_the_classes": (False, {}),
        "four_bits": (True, {"budget": 10}),
        "four_bits_with_rope_base": (False, {"budget": 10}),
        "kernels_in_modernbert": (True, ON_KERNELS | MODERNBERT),
        "kernel_unmasked_last_tile": (False, in_a_kernel("unmasked_last_tile")),
        "kernel_dropped_gemm_tail": (False, in_a_kernel("dropped_gemm_tail")),
        "kernel_window_off_by_one": (False, in_a_kernel("window_off_by_one") | MODERNBERT),
    }
)


def describe(rung):
    """The verdict of one precision, and the largest logit error among its passes."""
    ratios = [
        row.ratio
        for table in rung.slices.values()
        for row in table.query("facet == 'all' and metric == 'logits'").itertuples()
    ]
    return f"{rung.precision}: {worst(check.verdict for check in rung.checks)} ({figure(max(ratios))})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CATALOGUE))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--out", type=Path, help="a folder that gets each verdict and its evidence")
    options = parser.parse_args()

    wrong = []
    for name in options.names:
        should_pass, parameters = CATALOGUE[name]
        parameters = {
            "model": options.model,
            "candidate": f"{TESTS / 'plants.py'}:{name}",
            "dtype": options.dtype,
            "out": options.out and options.out / name,
        } | parameters
        result = parity.check(**parameters)
        if not (result.passed if should_pass else result.verdict == "different"):
            wrong.append(name)
        print(f"| {name} | {result.verdict} | {' | '.join(map(describe, result.rungs))} |", flush=True)
    print(f"{len(options.names) - len(wrong)} of {len(options.names)} right", *wrong)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
