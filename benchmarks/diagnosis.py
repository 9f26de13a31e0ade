"""Score the diagnosis: does it name the layer of a fault that no suspect describes, and never a wrong cause?

Usage: python benchmarks/diagnosis.py {layers,names,honest,cost} [--model MODEL] [--offer OFFER] [--alone] [NAME ...]
layers: faults outside the suspects, each in one layer. names: each suspect, at a value that the search has not been
told. honest: the detector on honest paths. cost: the diagnosis's time over that of the default run which it explains.
"""

import argparse
import os
import random
import sys
import tempfile
import time

import torch

import parity_lib as parity
from parity_lib.common.defaults import DEFAULT_MODEL
from parity_lib.faults.layers import feed_forward, gemm_drops_its_tail
from parity_lib.faults.registry import Fault, faults, suspects
from parity_lib.faults.site import Site, stock
from parity_lib.techniques.diagnosis.evidence import TENSORS
from parity_lib.techniques.diagnosis.signatures import certain, fit, named
from parity_lib.techniques.diagnosis.stages import failing_stages

STRANGERS = {"gemm_drops_its_tail": gemm_drops_its_tail}
NAMED, MOST_COST = 0.9, 3
COSTS = []
"""For each run, the time of its diagnosis over that of the rest."""


def stranger(change):
    """A fault that stays out of the registry."""
    STRANGERS[change.__name__] = Fault(change.__name__, change)


def block(site):
    """The layer's feed-forward block, whole."""
    last = feed_forward(site.layers[0])[-1][0]
    return next(child for child in site.layers[0].children() if last in child.modules())


@stranger
def block_scaled(site):
    site.after(block(site), lambda output: output * 1.3)


@stranger
def channels_swapped(site):
    site.after(block(site), lambda output: torch.cat([output[..., :8].flip(-1), output[..., 8:]], -1))


@stranger
def block_clamped(site):
    site.after(block(site), lambda output: output.clamp(-2 * output.std(), 2 * output.std()))


@stranger
def block_in_8_bits(site):
    site.after(block(site), lambda output: output.clamp(-448, 448).to(torch.float8_e5m2).to(output.dtype))


@stranger
def noisy_matrix(site):
    def noisy(weight):
        return weight + 0.2 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))

    site.edit(*feed_forward(site.layers[0])[0], lambda weight: noisy(weight).to(weight.dtype))


@stranger
def attention_output_scaled(site):
    site.after(site.attentions[0], lambda output: output * 0.7)


@stranger
def one_head_scaled(site):
    """A near neighbour of a suspect, which scales them all."""
    site.attend(lambda call: call.but(query=torch.cat([call.query[:, :1] * 1.5, call.query[:, 1:]], 1)))


@stranger
def one_head_silent(site):
    site.attend(lambda call: call.but(value=torch.cat([call.value[:, :1] * 0, call.value[:, 1:]], 1)))


@stranger
def own_token_masked(site):
    site.attend(lambda call: call.seeing(call.seen & ((call.distance != 0) | (call.seen.sum(-1, keepdim=True) == 1))))


@stranger
def late_values_halved(site):
    def halved(call):
        late = torch.arange(call.value.shape[2])[:, None] >= 48
        return call.but(value=torch.where(late, call.value / 2, call.value))

    site.attend(halved)


@stranger
def residual_leaks(site):
    site.after(site.layers[0], lambda output: output * 0.9)


class Offer:
    """Only the forward pass. A `hidden` model is out of parity's sight, as behind another runtime."""

    def __init__(self, model, hidden):
        self.model = [model] if hidden else model

    @torch.no_grad()
    def logits(self, ids):
        model = self.model[0] if isinstance(self.model, list) else self.model
        return model(input_ids=torch.tensor([ids])).logits


def run(options, fault, value=None, layer=None):
    def candidate(model, dtype):
        if options.alone and dtype == "float32":
            raise NotImplementedError("no float32")
        planted = fault.plant(stock(model, dtype), value, layer)
        wraps = options.offer != "model" and isinstance(planted, torch.nn.Module)
        return Offer(planted, options.offer == "hidden") if wraps else planted

    given = {"model": options.model, "workload": options.workload, "dtype": options.dtype, "diagnose": True}
    start, result = time.perf_counter(), parity.check(**given, candidate=candidate)
    diagnosis = result.evidence.diagnosis.seconds if result.evidence.diagnosis else 0
    COSTS.append(diagnosis / (time.perf_counter() - start - diagnosis))
    return result


def suspects_named(result):
    diagnosis = result.evidence.diagnosis
    trials = named(diagnosis and diagnosis.confirmation, result.evidence.thresholds)
    return [
        change
        for trial in trials[:1]
        if certain(diagnosis, trial)
        for change in trial.changes
        if change.suspect != TENSORS
    ]


def nearest(result):
    """The suspect that came closest, and the error before and after it."""
    lineup = result.evidence.diagnosis and (
        result.evidence.diagnosis.confirmation or result.evidence.diagnosis.screening
    )
    if not lineup or not lineup.trials:
        return ""
    best = fit(lineup, min(lineup.trials, key=lambda trial: trial.left.sum()))
    return f"{best.trial.changes[0].suspect}: {best.error:.3g} to {best.left:.3g}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def chosen(options, entries):
    return [entry for name, entry in entries.items() if name in options.names or not options.names]


def layers(options, model):
    rng, outcomes = random.Random(options.seed), []
    for fault in chosen(options, STRANGERS):
        layer = rng.randrange(len(Site(model).layers))
        result = run(options, fault, layer=layer)
        if result.verdict != "different":
            row(fault.name, layer, result.verdict)
            continue
        location, wrong = result.evidence.diagnosis.location, suspects_named(result)
        stages = failing_stages(location, result.evidence.thresholds) if location else []
        unknown = not wrong and "cause unknown" in " ".join(result.causes).lower()
        outcomes.append((stages[:1] == [layer + 1] and f"layer {layer}" in " ".join(result.causes), unknown))
        row(fault.name, layer, [stage - 1 for stage in stages], "cause unknown" if unknown else wrong, nearest(result))
    located, unknown = (sum(column) for column in zip(*outcomes, strict=True))
    print(f"{len(chosen(options, STRANGERS)) - len(outcomes)} were not different, and so had no diagnosis")
    print(f"Of {len(outcomes)} different: the layer named in {located}, a wrong name in {len(outcomes) - unknown}")
    return unknown == len(outcomes) and (located >= NAMED * len(outcomes) or options.offer == "hidden")


def names(options, model):
    rng, right, wrong, total = random.Random(options.seed), 0, 0, 0
    for fault in (fault for fault in chosen(options, suspects()) if fault.applies(model)):
        value = fault.values(model)[0]
        if fault.knob and fault.knob.step:
            value = float(f"{fault.own(model) * fault.knob.step ** (rng.choice([-1, 1]) * rng.uniform(3, 9)):.3g}")
        result = run(options, fault, value)
        found = suspects_named(result)
        correct = [change.suspect for change in found] == [fault.name]
        if correct and isinstance(value, float):
            correct = abs(found[0].value / value - 1) <= max(2 * (found[0].within or 0), 1e-3)
        elif correct:
            correct = found[0].value == value
        right, wrong, total = right + correct, wrong + (bool(found) and not correct), total + 1
        row(fault.name, value, result.verdict, [(change.suspect, change.value) for change in found], nearest(result))
    print(f"Of {total} suspects: {right} named, {wrong} given a wrong name")
    return not wrong and (options.alone or right >= NAMED * total)


def honest(options, model):
    options.alone, alarms = True, 0
    plain = {name: each for name, each in faults().items() if each.expected == "equivalent" and not each.parameters}
    for fault in (fault for fault in chosen(options, plain) if fault.applies(model)):
        result = run(options, fault)
        lineup = result.evidence.diagnosis and result.evidence.diagnosis.detection
        fits = [fit(lineup, trial) for trial in lineup.trials] if lineup else []
        best = max(fits, key=lambda each: each.share, default=None)
        alarms += result.verdict == "different"
        row(fault.name, result.verdict, best and f"{best.trial.changes[0].suspect}: a share of {best.share:.3f}")
    print(f"{alarms} false alarms")
    return not alarms


def cost(options, model):
    options.offer = "model"
    for name in options.names or ("rope_base", "block_scaled"):
        with tempfile.TemporaryDirectory() as empty:
            os.environ["PARITY_CACHE"] = empty
            run(options, (suspects() | STRANGERS)[name], layer=1 if name in STRANGERS else None)
        row(name, f"{COSTS[-1]:.2f}")
    return max(COSTS) <= MOST_COST


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["layers", "names", "honest", "cost"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workload", default="quick")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--offer", choices=["model", "logits", "hidden"], default="logits")
    parser.add_argument("--alone", action="store_true", help="the candidate refuses float32")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    met = globals()[options.part](options, stock(options.model, "float32"))
    print("The diagnosis took", ", ".join(f"{each:.2f}" for each in COSTS), "times as long as the runs")
    return not met


if __name__ == "__main__":
    sys.exit(main())
