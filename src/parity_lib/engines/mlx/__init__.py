"""mlx-lm models."""

from parity_lib.core.engines import Engine

BITS = {"4bit": 4, "8bit": 8}
ENGINE = Engine(
    "mlx",
    f"{__name__}.model",
    needs=("mlx", "mlx_lm", "transformers"),
    options=tuple(BITS),
    lossy_options=tuple(BITS),
    reads_weights=True,
    adopts="mlx.nn",
)
