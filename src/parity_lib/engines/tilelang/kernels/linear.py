"""y = x W^T + bias. Each target has its own kernel, since their fast forms have nothing in common."""

from dataclasses import dataclass
from math import prod
from typing import Any

import tilelang.language as T
import torch

from parity_lib.engines.tilelang.kernels.memory import lasting_copy, new_empty
from parity_lib.engines.tilelang.kernels.numerics import as_float, fma, narrow, stored_as
from parity_lib.engines.tilelang.kernels.target import Target, has_avx512, kernel, sizes

DEPTH = 128
"""Terms in one partial sum. One long chain would lose more digits than a BLAS does."""
TILE_ROWS = 6
"""With four vectors of columns, these fill 24 of AVX-512's 32 registers; with two, 12 of AVX2's 16."""
TILES_IN_A_BLOCK = 43
CUDA_TILE, CUDA_DEPTH = 64, 32


@dataclass(frozen=True)
class Packed:
    """A layer's weights as its kernel reads them."""

    weights: Any
    bias: Any
    """In float32, and padded to whole panels."""
    shape: tuple[int, int]


def pack(weight: Any, bias: Any = None) -> Packed:
    """On a CPU: panels of columns, each contiguous, in 16 bits where that loses nothing. Decoding is bound by them."""
    weight, (outputs, inputs) = weight.detach(), weight.shape
    on_cpu = weight.device.type == "cpu"
    width = CUDA_TILE if not on_cpu else 64 if has_avx512() else 16
    padding = -outputs % width
    bias = weight.new_zeros(outputs) if bias is None else bias.detach()
    bias = torch.nn.functional.pad(bias.float(), (0, padding)).view(-1, width)
    if not on_cpu:
        return Packed(weight.contiguous(), bias, (outputs, inputs))
    short = weight.bfloat16()
    halves = torch.nn.functional.pad(short if torch.equal(short, weight) else weight, (0, 0, 0, padding))
    halves = halves.view(-1, 2, width // 2, inputs)
    if halves.dtype == torch.bfloat16:  # one word holds column j and column j + width / 2
        panels = lasting_copy(halves.permute(0, 3, 2, 1)).view(torch.int32).squeeze(-1)
    else:
        panels = lasting_copy(halves.permute(0, 3, 1, 2)).flatten(2).view(torch.int32)
    return Packed(panels, bias, (outputs, inputs))


def linear(x: Any, packed: Packed) -> Any:
    (outputs, inputs), (panels, width), storage = packed.shape, packed.bias.shape, stored_as(x.dtype)
    *batch, given = x.shape
    if given != inputs:
        raise ValueError(f"the layer takes {inputs} inputs, not {given}")
    x, rows, y = x.contiguous(), prod(batch), new_empty(x, (*batch, panels * width))
    if packed.weights.is_cpu:
        tiling = (1, 1) if rows == 1 else (TILE_ROWS, 1 if rows <= 2 * TILE_ROWS else TILES_IN_A_BLOCK)
        launch = kernel(cpu_source, x.device, storage, packed.weights.shape[-1] < width, width, *tiling)
        launch(x.float(), packed.weights, packed.bias, y, M=rows, K=inputs, panels=panels)
    else:
        launch = kernel(cuda_source, x.device, storage)
        launch(x, packed.weights, packed.bias, y, M=rows, N=outputs, K=inputs, panels=panels)
    return y if panels * width == outputs else y[..., :outputs].contiguous()


def cpu_source(target: Target, storage: str, paired: bool, width: int, rows: int, tiles: int) -> Any:
    """A tile of `rows` by `width` sums stays in registers. Where several tiles share a panel, it is widened once."""
    M, K, panels = sizes("M K panels")
    half, block, staged = width // 2, rows * tiles, paired and tiles > 1

    def word(w: Any, panel: Any, k: Any, j: Any, side: int) -> Any:
        if not paired:
            return w[panel, k, side * half + j]
        return w[panel, k, j] & -0x10000 if side else w[panel, k, j] << 16

    @T.prim_func
    def linear(
        x: T.Tensor((M, K), "float32"),
        w: T.Tensor((panels, K, half if paired else width), "int32"),
        bias: T.Tensor((panels, width), "float32"),
        y: T.Tensor((M, panels, width), storage),
    ) -> None:
        with target.grid(T.ceildiv(M, block), panels) as (b, p):
            # Integers, so that the compiler knows that it cannot overlap the sums, and leaves those in registers.
            stage = T.alloc_local((DEPTH if staged else 1, width), "int32")
            sums = T.alloc_local((rows, width), "float32")
            total = T.alloc_local((block, width), "float32")
            T.clear(stage)
            T.clear(sums)
            T.clear(total)
            for part in T.serial(T.ceildiv(K, DEPTH)):
                start = part * DEPTH
                depth = T.min(DEPTH, K - start)
                if staged:
                    for k, j in T.grid(depth, half):
                        stage[k, j] = word(w, p, start + k, j, 0)
                        stage[k, half + j] = word(w, p, start + k, j, 1)
                for tile in T.serial(T.min(tiles, T.ceildiv(M - b * block, rows))):
                    for i in T.unroll(rows, explicit=True):
                        for j in T.serial(width):
                            sums[i, j] = 0.0
                    for k, j in T.grid(depth, half):
                        left = as_float(stage[k, j] if staged else word(w, p, start + k, j, 0))
                        right = as_float(stage[k, half + j] if staged else word(w, p, start + k, j, 1))
                        for i in T.unroll(rows, explicit=True):
                            value = x[T.min(b * block + tile * rows + i, M - 1), start + k]
                            sums[i, j] = fma(value, left, sums[i, j])
                            sums[i, half + j] = fma(value, right, sums[i, half + j])
                    for i in T.unroll(rows, explicit=True):
                        for j in T.serial(width):
                            total[tile * rows + i, j] += sums[i, j]
            for i, j in T.grid(block, width):
                if b * block + i < M:
                    y[b * block + i, p, j] = narrow(total[i, j] + bias[p, j], storage)

    return linear


def cuda_source(target: Target, storage: str) -> Any:
    """bfloat16 goes through the tensor cores, with no split along K. They would cut float32 down to TF32."""
    M, N, K, panels = sizes("M N K panels")
    side, depth, exact = CUDA_TILE, CUDA_DEPTH, storage == "float32"
    dtype = "float32" if exact else "bfloat16"

    @T.prim_func
    def linear(
        x: T.Tensor((M, K), dtype),
        w: T.Tensor((N, K), dtype),
        bias: T.Tensor((panels, side), "float32"),
        y: T.Tensor((M, panels, side), storage),
    ) -> None:
        with target.grid(T.ceildiv(M, side), panels) as (b, p):
            target.await_inputs()
            x_tile = T.alloc_shared((side, depth + exact), dtype)  # an odd stride spreads a column over the banks
            w_tile = T.alloc_shared((side, depth + exact), dtype)
            sums = T.alloc_fragment((side, side), "float32")
            total = T.alloc_fragment((side, side), "float32")
            T.clear(total)
            for part in T.serial(T.ceildiv(K, DEPTH)):
                T.clear(sums)
                for step in T.serial(T.min(DEPTH // depth, T.ceildiv(K - part * DEPTH, depth))):
                    start = part * DEPTH + step * depth
                    for i, k in T.Parallel(side, depth):
                        row, column, zero = b * side + i, p * side + i, T.cast(0, dtype)
                        x_tile[i, k] = T.if_then_else(row < M and start + k < K, x[row, start + k], zero)
                        w_tile[i, k] = T.if_then_else(column < N and start + k < K, w[column, start + k], zero)
                    if exact:
                        for k in T.serial(depth):
                            for i, j in T.Parallel(side, side):
                                sums[i, j] = fma(x_tile[i, k], w_tile[j, k], sums[i, j])
                    else:
                        T.gemm(x_tile, w_tile, sums, transpose_B=True)
                for i, j in T.Parallel(side, side):
                    total[i, j] += sums[i, j]
            for i, j in T.Parallel(side, side):
                if b * side + i < M:
                    y[b * side + i, p, j] = narrow(total[i, j] + bias[p, j], storage)

    return linear
