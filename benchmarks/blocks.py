"""Score the check of blocks: on honest engines, on the causes that it leads to, and by its cost.

Usage: python benchmarks/blocks.py {honest,causes,cost} [--model MODEL] [--alone] [NAME ...]

honest: real engines and a port from scratch. causes: the scoreboard's faults of the forward pass and the weights.
cost: the processor time of a default report, from an empty cache, with the check over that without.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import parity_lib as parity
from parity_lib.common.defaults import DEFAULT_MODEL
from parity_lib.faults.registry import faults
from parity_lib.faults.site import stock
from parity_lib.passes import forward
from parity_lib.techniques.diagnosis.evidence import TENSORS
from parity_lib.techniques.diagnosis.signatures import certain, named

PORT = f"{Path(__file__).parents[1] / 'examples' / 'fused_llama.py'}:load"
HONEST = ("torch+eager", "torch+compile", "mlx", "tilelang", PORT)
RIGHT, MOST_COST = 0.85, 1.25
OF_TENSORS = {
    "norm_weights_shifted",
    "gate_and_up_swapped",
    "head_lost_to_tying",
    "attention_bias_dropped",
    "position_offset",
}
"""Suspects that are planted by changing tensors, so that naming those is right too."""
CONSTANTS = {
    "norm_epsilon": "norm epsilon",
    "activation": "activation",
    "embedding_scale": "input scale",
    "rope_factor": "RoPE frequency",
}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def honest(options):
    results = []
    for candidate in options.names or HONEST:
        results.append(result := parity.check(model=options.model, candidate=candidate, workload="quick", max_tokens=8))
        blocks = result.blocks().eval("share = off / positions").groupby("precision")
        figures = (f"{name}: {each['median'].max():.2f}, {each['share'].max():.1%} off" for name, each in blocks)
        row(Path(candidate).name, result.verdict, *figures)
    return all(results)


def first_cause(fault, value, result):
    """It is "right", "wrong", or "none" if nothing is stated as the cause."""
    diagnosis = result.evidence.diagnosis
    trials = named(diagnosis.confirmation, result.evidence.thresholds)
    if not (trials and certain(diagnosis, trials[0])):
        kinds = [each.kind for each in diagnosis.constants[:1]]
        return (
            "none"
            if not kinds
            else "right"
            if kinds == [CONSTANTS.get(fault.name.removesuffix("_in_the_head_too"))]
            else "wrong"
        )
    changes = trials[0].changes
    if [each.suspect for each in changes] == [TENSORS]:
        return "right" if fault.name in OF_TENSORS or not fault.suspect else "wrong"
    fits = all(
        each.value == value or (each.within and abs(each.value / value - 1) <= 2 * each.within) for each in changes
    )
    return "right" if fits and [(each.suspect, each.layer) for each in changes] == [(fault.name, None)] else "wrong"


def causes(options):
    def candidate(model, dtype):
        if options.alone and dtype == "float32":
            raise NotImplementedError
        return fault.candidate()(model, dtype)

    found, model = [], stock(options.model, "float32")
    for fault in faults().values():
        chosen = fault.name in options.names or not options.names
        if chosen and fault.kind in ("forward", "weights") and fault.expected == "different" and fault.applies(model):
            given = {"model": options.model, "workload": "quick", "diagnose": True, "passes": [forward()]}
            result = parity.check(**given, **fault.parameters, candidate=candidate)
            found.append(first_cause(fault, fault.values(model)[0], result) if result.causes else "none")
            row(fault.name, result.verdict, found[-1], "".join(result.causes[:1])[:150])
    print(f"Of {len(found)} first causes, {found.count('right')} are right and {found.count('wrong')} are wrong")
    return found.count("right") >= RIGHT * len(found) and "wrong" not in found


def cost(options):
    def seconds(notebook, blocks):
        with tempfile.TemporaryDirectory() as folder:
            given = ["-p", "model", options.model, "-p", "blocks", str(blocks), "-p", "out", f"{folder}/report"]
            given += ["-p", "workload", "quick"] if notebook == "mlx" else []  # as `make report` runs it
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            command = [sys.executable, "-m", "parity_lib", "run", notebook, *given]
            subprocess.run(command, env=os.environ | {"PARITY_CACHE": folder}, check=True, capture_output=True)
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    ratios = []
    for notebook in options.names or ("torch", "mlx"):
        without, with_blocks = seconds(notebook, False), seconds(notebook, True)
        ratios.append(with_blocks / without)
        row(notebook, f"{without:.0f} s", f"{with_blocks:.0f} s", f"{ratios[-1]:.2f}")
    return max(ratios) <= MOST_COST


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["honest", "causes", "cost"], nargs="?", default="cost")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--alone", action="store_true", help="the candidate refuses float32")
    options = parser.parse_intermixed_args()
    return not globals()[options.part](options)


if __name__ == "__main__":
    sys.exit(main())
