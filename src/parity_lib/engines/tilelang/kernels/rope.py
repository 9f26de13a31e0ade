"""Rotary position embedding, in the layout that pairs coordinate i with i + half."""

from typing import Any

import tilelang.language as T

from parity_lib.engines.tilelang.kernels.numerics import fma, narrow, stored_as, widen
from parity_lib.engines.tilelang.kernels.target import Target, kernel, sizes


def rope(x: Any, cos: Any, sin: Any) -> Any:
    """`x` is [batch, heads, tokens, width]; `cos` and `sin` are [batch or 1, tokens, width]."""
    batch, heads, tokens, width = x.shape
    y = x.new_empty((batch, tokens, heads, width))
    if cos.shape[0] != batch:
        cos, sin = cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)
    launch = kernel(source, x.device, stored_as(x.dtype), width // 2)
    launch(x.transpose(1, 2).contiguous(), cos.contiguous(), sin.contiguous(), y, M=batch * tokens, heads=heads)
    return y.transpose(1, 2)


def source(target: Target, storage: str, half: int) -> Any:
    M, heads = sizes("M heads")

    @T.prim_func
    def rope(
        x: T.Tensor((M, heads, 2, half), storage),
        cosines: T.Tensor((M, 2, half), storage),
        sines: T.Tensor((M, 2, half), storage),
        y: T.Tensor((M, heads, 2, half), storage),
    ) -> None:
        with target.grid(M, heads) as (row, head):
            target.await_inputs()
            for side in target.rows(2):
                for i in target.columns(half):
                    turned = widen(x[row, head, 1 - side, i]) * widen(sines[row, side, i])
                    signed = T.Select(side == 0, -turned, turned)
                    y[row, head, side, i] = narrow(
                        fma(widen(x[row, head, side, i]), widen(cosines[row, side, i]), signed), storage
                    )

    return rope
