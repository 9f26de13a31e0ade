"""laya's decision models."""

from parity_lib.core.engines import Engine

ENGINE = Engine(
    "laya", f"{__name__}.model", needs=("laya", "torch", "transformers"), options=("tilelang", "compile", "onnx")
)
