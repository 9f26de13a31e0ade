"""transformers models on parity's TileLang kernels."""

from parity_lib.core.engines import Engine

ENGINE = Engine("tilelang", f"{__name__}.model", needs=("tilelang", "torch", "transformers"), shares_tokenizer=True)
