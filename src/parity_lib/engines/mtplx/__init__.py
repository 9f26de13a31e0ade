"""MTPLX, which needs an environment of its own."""

from parity_lib.core.engines import Engine

INSTALL = (
    "the mtplx engine needs an environment of its own; make one with pip install '.[mtplx]' in a checkout of "
    "parity, run parity record mtplx there, and give the recording as candidate (docs/cache.md)"
)
ENGINE = Engine("mtplx", f"{__name__}.model", needs=("mtplx", "mlx", "mlx_lm", "transformers"), install=INSTALL)
