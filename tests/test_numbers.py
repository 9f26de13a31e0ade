"""Fingerprints, traces and intervals, against values worked out another way."""

import hashlib
import struct

import mlx.core as mx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

from parity_lib import fingerprint_array
from parity_lib.common.precision import precision_of_values
from parity_lib.core.checks.intervals import Slicing, clustered_ratio
from parity_lib.core.evidence.floor import noise_floor
from parity_lib.core.evidence.trace import Errors, ScoringRequest, compare, estimate, summarize
from parity_lib.core.thresholds import Thresholds

VALUES = [[1.0, -2.5, 0.0], [0.375, 8.0, -1.0]]


@pytest.mark.parametrize(
    "array",
    [
        VALUES,
        np.array(VALUES, ">f8"),
        np.asfortranarray(np.array(VALUES, np.float16)),
        torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True),
        mx.array(VALUES, mx.bfloat16),
    ],
    ids=["list", "big-endian", "column-major", "torch", "mlx"],
)
def test_fingerprint_is_of_little_endian_float32(array):
    digest = hashlib.sha256(struct.pack("<6f", *VALUES[0], *VALUES[1])).hexdigest()
    assert fingerprint_array(array) == {"shape": [2, 3], "sha256": digest}


def logits(seed, scale=1.0, shape=(200, 1000)):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def errors(reference, other, exact=True):
    traces = [summarize(values, ScoringRequest(())) for values in (reference, other)]
    return compare(reference, traces[0], other, traces[1]) if exact else estimate(*traces)


@pytest.mark.parametrize("noise", [1e-5, 0.05, 1.0])
def test_errors_are_exact_and_their_estimates_are_close(noise):
    reference = logits(0, 4)
    other = reference + logits(1, noise)
    log_p, log_q = (special.log_softmax(values.astype(float), axis=1) for values in (reference, other))
    exact, estimated = errors(reference, other), errors(reference, other, exact=False)
    assert exact.kl == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(axis=1), rel=1e-3, abs=1e-14)
    assert exact.bands.mean(axis=1) == pytest.approx((log_q - log_p).var(axis=1), rel=1e-4)
    assert estimated.bands.mean() == pytest.approx(exact.bands.mean(), rel=0.1)
    assert 0.75 < estimated.kl.mean() / exact.kl.mean() < 2


def test_a_constant_is_no_error():
    reference = np.round(logits(0, 4) * 64) / 64
    assert max(values.max() for _, values in errors(reference, reference + 1000)) < 1e-14


def test_rare_tokens_show_in_their_band_where_kl_is_blind():
    reference = logits(0)
    reference[:, 900:] -= 20
    found = errors(reference, reference - 20 * (np.arange(1000) >= 900).astype(np.float32))
    assert found.kl.max() < 1e-7
    assert (found.bands.argmax(axis=1) == 3).all()


def test_masked_tokens_are_alike_however_the_mask_is_written():
    reference, other = logits(0), logits(0)
    reference[:, :10], other[:, :10] = -np.inf, np.finfo(np.float32).min
    assert errors(reference, other).peak.max() == 0


def test_nan_and_infinity_are_counted():
    broken = logits(0, shape=(4, 100))
    broken[1, 3], broken[2, 4], broken[3, 5:7] = np.nan, np.inf, -np.inf
    trace = summarize(broken, ScoringRequest(()))
    assert (trace.nonfinite.tolist(), trace.usable.tolist()) == ([0, 1, 1, 2], [True, False, False, True])


def test_the_sketch_is_the_one_that_recordings_were_made_with():
    sketch = summarize(np.arange(100, dtype=np.float32)[None] % 7, ScoringRequest(())).sketch
    bits = "".join(f"{byte:08b}" for byte in hashlib.shake_128(b"parity sketch 1").digest(1))
    first_bucket = sum((index % 7 - 2.95) * (-1) ** int(bits[index]) for index in range(6)) / 6**0.5
    assert (sketch.shape, sketch[0, 0]) == ((1, 16), pytest.approx(first_bucket))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_precision_is_read_from_the_values(name):
    assert precision_of_values(torch.tensor(logits(0)).to(getattr(torch, name)).float().numpy()) == name


def test_a_reordering_that_changes_the_model_is_no_floor():
    def flat(value):
        return Errors(kl=np.full(3, value), bands=np.full((3, 4), value), peak=np.full(3, value), gap=np.full(3, value))

    assert noise_floor([flat(1e-11), flat(9e-11)]).kl[0] == 9e-11
    assert noise_floor([flat(1e-11), flat(1e-3)]).kl[0] == 1e-11


def interval(rng, cases, length, ratio):
    """Errors whose size varies by position and, differently on the two sides, by case."""
    groups = np.repeat(np.arange(cases), length)
    size = rng.lognormal(0, 0.7, len(groups))
    error, floor = (size * rng.chisquare(1, len(groups)) * rng.lognormal(0, 0.25, cases)[groups] for _ in range(2))
    error *= ratio**2
    found = Slicing(np.zeros(len(groups)), groups).ratios(error, error, floor, floor.max(), 0.001, Thresholds())
    return pd.DataFrame(found).iloc[0]


def test_intervals_hold_the_true_ratio():
    rng = np.random.default_rng(0)
    found = pd.DataFrame([interval(rng, 10, 40, 2.0) for _ in range(2000)])
    assert (found["low"] > 2).mean() <= 0.003  # 0.1% is promised, which is 2 of these runs
    assert (found["high"] < 2).mean() <= 0.06  # and here 5%


def test_more_tokens_of_one_case_are_not_more_cases():
    rng = np.random.default_rng(0)
    one_long, many_short = interval(rng, 1, 5000, 1.0), interval(rng, 100, 50, 1.0)
    assert one_long["high"] / one_long["ratio"] > 1.3
    assert many_short["high"] / many_short["ratio"] < 1.1


def test_the_jackknife_of_equal_cases_is_the_t_interval():
    values = np.array([1.0, 2.0, 3.0, 4.0, 5.0])
    margin = 2.7764 * values.std(ddof=1) / 5**0.5  # Student's t with 4 degrees of freedom
    below_on_a_log_scale, above = 3 * np.exp(-margin / 3), 3 + margin
    assert clustered_ratio(values, np.ones(5), 0.975) == pytest.approx((below_on_a_log_scale, above), abs=1e-4)
