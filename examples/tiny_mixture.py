"""Train a tiny mixture of experts and a drafter for it, in about half a minute on a CPU.

Usage: python examples/tiny_mixture.py FOLDER [SEED]
It writes FOLDER/mixture and FOLDER/drafter. The sizes are awkward on purpose, and the head is not tied.
"""

import sys
from pathlib import Path

import torch

from parity_lib.faults import tiny

folder, seed = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
torch.set_num_threads(1)  # so that the weights do not depend on the number of cores
tiny.mixture(folder / "mixture", seed, steps=120, hidden_size=96, intermediate_size=56, tie_word_embeddings=False)
tiny.drafter(folder / "drafter")
