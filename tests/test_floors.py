"""The reference leaves out only work that adds nothing: float64 after a trial, and the logits of a prompt."""

import numpy as np
import pytest
import torch
import transformers

from parity_lib.core.evidence.floor import float64_adds_nothing, with_trial
from parity_lib.core.evidence.trace import Errors
from parity_lib.passes import forward
from parity_lib.runtime import floors


def errors(*sizes):
    """In units of 1e-5, which is well over the least floor."""
    squares = np.square(1e-5 * np.array(sizes))
    return Errors(kl=squares, bands=squares[:, None], peak=squares, gap=squares)


@pytest.mark.parametrize(
    ("float64", "shifted", "left_out"),
    [
        pytest.param((2, 1, 1), (0, 8, 8, 8, 8), True, id="far lower"),
        pytest.param((0.01, 0.01, 0.01), (0, 0.01, 0.01, 0.01), True, id="under the least floor"),
        pytest.param((9, 1, 1, 1, 1), (0, 8, 8, 8, 50), False, id="high at the first position"),
        pytest.param((1, 1, 1), (1.5, 1.5, 1.5, 20), False, id="about as high in the trial"),
        pytest.param((1, 1, 1), (1, 8, 8, 8, 1000), False, id="the other path is not honest after the trial"),
    ],
)
def test_when_float64_is_left_out(float64, shifted, left_out):
    assert float64_adds_nothing(errors(*float64), errors(*shifted)) is left_out


def test_the_trial_stands_in_only_where_the_shift_changes_nothing():
    assert np.array_equal(with_trial(errors(0, 0.5, 8, 0), errors(1, 2, 1)).bands, errors(2, 0.5, 8, 2).bands)


def test_leaving_it_out_hardly_changes_the_floor(check, monkeypatch):
    trials = []

    def floor(decide):
        monkeypatch.setattr(floors, "float64_adds_nothing", lambda *found: trials.append(decide(*found)) or trials[-1])
        result = check("torch+eager", dtype="float32", passes=[forward()])
        assert result.passed
        return result.positions()["logits_floor"]

    short, whole = floor(float64_adds_nothing), floor(lambda *_: False)
    assert trials == [True, False]
    assert short.mean() == pytest.approx(whole.mean(), rel=0.05)


def test_a_reference_that_keeps_only_a_count_of_rows_scores_decoding(check):
    def load(model, dtype):
        class Counting(transformers.LlamaForCausalLM):
            def forward(self, input_ids=None, attention_mask=None, logits_to_keep=0, **more):
                return super().forward(input_ids, attention_mask, logits_to_keep=int(logits_to_keep), **more)

        return Counting.from_pretrained(model, dtype=getattr(torch, dtype))

    assert check("torch+eager", reference=load, dtype="float32").verdict == "equivalent"
