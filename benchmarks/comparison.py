"""Time parity's comparison of two blocks of logits beside plain torch: float64 log_softmax, and the KL.

Usage: python benchmarks/comparison.py
Both get one thread, and take turns. parity's side also finds the top tokens, the sketches and the errors by band.
"""

import sys
import time

import numpy as np
import torch

from parity_lib.core.evidence.trace import ScoringRequest, compare, summarize

ROWS, VOCABULARY, TURNS, TARGET = 128, 150_000, 9, 1.0


def with_parity(reference, candidate):
    return compare(
        reference, summarize(reference, ScoringRequest(())), candidate, summarize(candidate, ScoringRequest(()))
    ).kl


def with_torch(reference, candidate):
    log_p, log_q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (reference, candidate))
    return (log_p.exp() * (log_p - log_q)).sum(-1).numpy()


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    reference = rng.normal(0, 4, (ROWS, VOCABULARY)).astype(np.float32)
    blocks = reference, reference + rng.normal(0, 0.05, reference.shape).astype(np.float32)
    np.testing.assert_allclose(with_parity(*blocks), with_torch(*blocks), rtol=1e-5)
    ratios = [seconds(with_torch, *blocks) / seconds(with_parity, *blocks) for _ in range(TURNS)]
    print(
        f"comparing {ROWS} rows of {VOCABULARY:,} logits: {np.median(ratios):.2f} times as fast as plain torch "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {TURNS} turns; the target is at least {TARGET:g})"
    )
    return bool(np.median(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
