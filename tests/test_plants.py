"""In any architecture, an honest difference leaves the logits and tokens as they were, but for rounding."""

import pytest
import torch
from test_suspects import ARCHITECTURES, IDS, build

from parity_lib import Sampling
from parity_lib.engines.torch.model import adopt
from parity_lib.faults.errors import NotApplicableError
from parity_lib.faults.registry import faults
from parity_lib.runtime.logits import all_logits

HONEST = [each for each in faults().values() if each.expected == "equivalent" and each.kind in ("forward", "decoding")]


def outputs(thing):
    runner, ids = adopt(thing) if isinstance(thing, torch.nn.Module) else thing, IDS[0, :41].tolist()
    logits = all_logits(runner.logits, ids)
    generate = getattr(runner, "generate", None)
    return logits - logits.mean(axis=1, keepdims=True), generate and generate([ids, ids[:9]], Sampling(max_tokens=3))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_honest_difference_is_honest(architecture):
    (right, answers), planted = outputs(build(architecture)), 0
    for entry in HONEST:
        try:
            logits, generations = outputs(entry.plant(build(architecture)))
        except NotApplicableError:
            continue
        planted += 1
        assert logits == pytest.approx(right, abs=0.02 if entry.name == "positions_shifted" else 1e-3), entry.name
        if generations:
            assert [each.tokens for each in generations] == [each.tokens for each in answers], entry.name
    assert planted >= 7
