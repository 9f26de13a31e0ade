"""True float32. Libraries may multiply float32 tensors in TF32 or bfloat16, which would hide small faults."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parity_lib.common.arrays import Array, to_float32

NO_TF32 = {
    "MLX_ENABLE_TF32": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
    "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
}
"""The environment of every engine's process. NVIDIA's containers turn TF32 on, and MLX does by default."""
PROBE_SIZE = 256
LARGEST_ERROR = 2e-5
"""Of a product, relative to its size. float32 gives about 2e-7, and TF32 3e-4."""


def use_true_float32() -> None:
    """Undo what the environment or a start-up script has set in torch."""
    import torch

    backends = torch.backends
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for each in (backends, backends.mkldnn, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
        each.fp32_precision = "ieee"


def multiplies_in_float32(product: Callable[[Array, Array], Any]) -> bool:
    """Observed, since a flag does not show every way to turn TF32 on. `product(a, b)` is `a @ b.T`."""
    first, second = np.random.default_rng(0).standard_normal((2, PROBE_SIZE, PROBE_SIZE), np.float32)
    exact = first.astype(np.float64) @ second.T
    return bool(np.linalg.norm(to_float32(product(first, second)) - exact) < LARGEST_ERROR * np.linalg.norm(exact))
