"""An activation, alone or times a second tensor as in SwiGLU and GeGLU."""

from typing import Any

import tilelang.language as T

from parity_lib.engines.tilelang.kernels import numerics
from parity_lib.engines.tilelang.kernels.numerics import narrow, stored_as, widen
from parity_lib.engines.tilelang.kernels.target import Target, kernel, sizes

FUNCTIONS = {"silu": numerics.silu, "gelu": numerics.gelu, "gelu_tanh": numerics.gelu_tanh}


def activation(function: str, x: Any, times: Any = None) -> Any:
    if times is not None and times.shape != x.shape:
        raise ValueError(f"the shapes {list(x.shape)} and {list(times.shape)} differ")
    x, y, width = x.contiguous(), x.new_empty(x.shape), x.shape[-1]
    launch = kernel(source, x.device, stored_as(x.dtype), function, times is not None)
    launch(x, x if times is None else times.contiguous(), y, M=x.numel() // width, N=width)
    return y


def source(target: Target, storage: str, function: str, gated: bool) -> Any:
    M, N = sizes("M N")

    @T.prim_func
    def activation(
        x: T.Tensor((M, N), storage), times: T.Tensor((M, N), storage), y: T.Tensor((M, N), storage)
    ) -> None:
        with target.grid(M) as row:
            target.await_inputs()
            # Stored, because TileLang would write out a named value at each use, and take minutes over the result.
            value = T.alloc_local((1,), "float32")
            value[0] = 0.0
            for j in target.lanes(N):
                given = widen(x[row, j])
                value[0] = FUNCTIONS[function](given)
                y[row, j] = narrow(value[0] * widen(times[row, j]) if gated else value[0], storage)

    return activation.with_attr("global_symbol", f"gated_{function}" if gated else function)
