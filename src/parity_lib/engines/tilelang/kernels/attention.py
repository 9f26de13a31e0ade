"""softmax(q k^T scale) v, with grouped heads and any boolean mask: causal, padded, windowed or over a cache.

A block takes the queries of a few tokens for all the heads that share a key head, one to a lane. It passes over the
keys twice: for each lane's largest score, and then for the sums. An online softmax would rescale at the edges of its
tiles, and padding moves those. A hidden key is skipped, not weighted by zero, so not even a NaN in it can show.
"""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any

import tilelang.language as T
import torch

from parity_lib.engines.tilelang.kernels.numerics import exp, fma, narrow, stored_as, widen
from parity_lib.engines.tilelang.kernels.target import Target, kernel, sizes

FEW_LANES, MANY_LANES = 16, 48
"""For decoding, and for a prompt."""
MOST_TOKENS = 32
"""In a tile, each with a bit of a word."""
KEYS = 16
"""In a tile."""
STEP = 8
"""Terms that are added between a load and a store of a sum."""
HIDDEN = -1.0
"""In place of a probability."""


@dataclass(frozen=True)
class Visible:
    """A mask as the kernel reads it: for each tile of queries and each key, a bit for each query that sees the key."""

    words: Any
    extents: dict[str, int]
    group: int
    tokens: int
    """In a tile."""


def pack_mask(mask: Any, group: int) -> Visible:
    """`mask` is boolean, [batch, queries, keys]. `group` query heads share a key head."""
    batch, queries, keys = mask.shape
    tokens = min(max((FEW_LANES if queries * group <= 2 * FEW_LANES else MANY_LANES) // group, 1), MOST_TOKENS)
    tiles, key_tiles = math.ceil(queries / tokens), math.ceil(keys / KEYS)
    words = mask.new_empty((batch, tiles, key_tiles, KEYS), dtype=torch.int32)
    extents = {"batch": batch, "queries": queries, "keys": keys, "tiles": tiles, "key_tiles": key_tiles}
    kernel(mask_source, mask.device)(mask.contiguous().view(torch.uint8), words, tokens, **extents)
    return Visible(words, extents, group, tokens)


def attention(q: Any, k: Any, v: Any, visible: Visible, scale: float) -> Any:
    """`q`, `k` and `v` are [batch, heads, tokens, width]. The result is [batch, tokens, heads, width]."""
    (batch, heads, queries, width), extents = q.shape, visible.extents
    y = q.new_empty((batch, extents["tiles"] * visible.tokens, heads, width))
    launch = kernel(source, q.device, stored_as(q.dtype), width, visible.group, visible.tokens)
    q, k, v = q.transpose(1, 2).contiguous(), k.contiguous(), v.contiguous()
    launch(q, k, v, visible.words, y, scale, heads=k.shape[1], **extents)
    return y[:, :queries]


def mask_source(target: Target) -> Any:
    batch, queries, keys, tiles, key_tiles = sizes("batch queries keys tiles key_tiles")

    @T.prim_func
    def pack_mask(
        mask: T.Tensor((batch, queries, keys), "uint8"),
        words: T.Tensor((batch, tiles, key_tiles, KEYS), "int32"),
        tokens: T.int32,
    ) -> None:
        with target.grid(tiles, key_tiles, batch) as (tile, key_tile, b):
            target.await_inputs()
            seen = target.tile((KEYS,), "int32")
            for j in target.lanes(KEYS):
                seen[j] = 0
            for i in T.serial(T.min(tokens, queries - tile * tokens)):
                for j in target.lanes(KEYS):
                    key = key_tile * KEYS + j
                    if key < keys:
                        seen[j] |= T.cast(mask[b, tile * tokens + i, key] != 0, "int32") << T.cast(i, "int32")
            for j in target.lanes(KEYS):
                words[b, tile, key_tile, j] = seen[j]

    return pack_mask


def source(target: Target, storage: str, width: int, group: int, tokens: int) -> Any:
    batch, queries, keys, heads, tiles, key_tiles = sizes("batch queries keys heads tiles key_tiles")
    lanes, step = FEW_LANES * math.ceil(tokens * group / FEW_LANES), math.gcd(width, STEP)
    kept = 4 if target.arch else 32  # tiles of scores that wait for the second pass; later ones are computed again

    @T.macro
    def load(staged: Any, tensor: Any, b: Any, head: Any, key_tile: Any) -> None:
        for j in target.rows(KEYS):
            for d in target.columns(width):
                staged[j, d] = widen(tensor[b, head, T.min(key_tile * KEYS + j, keys - 1), d])
        target.barrier()

    @T.macro
    def clear(tile: Any) -> None:
        for i in target.rows(tile.shape[0]):
            for j in target.columns(tile.shape[1]):
                tile[i, j] = 0.0

    @T.macro
    def multiply(scores: Any, first: Any, staged: Any, query: Any) -> None:
        for j in target.rows(KEYS):
            for lane in target.columns(lanes):
                scores[first + j, lane] = 0.0
        for part in T.serial(width // step):
            for j in target.rows(KEYS):
                for lane in target.columns(lanes):
                    for i in T.unroll(step, explicit=True):
                        d = part * step + i
                        scores[first + j, lane] = fma(staged[j, d], query[d, lane], scores[first + j, lane])
        target.barrier()

    @T.macro
    def add_values(sums: Any, staged: Any, weights: Any, some_hidden: bool) -> None:
        for part in T.serial(KEYS // STEP):
            for d in target.rows(width):
                for lane in target.columns(lanes):
                    for i in T.unroll(STEP, explicit=True):
                        j = part * STEP + i
                        weight, value, so_far = weights[j, lane], staged[j, d], sums[d, lane]
                        added = fma(value, weight, so_far)
                        sums[d, lane] = T.Select(weight == HIDDEN, so_far, added) if some_hidden else added

    @T.prim_func
    def attention(
        q: T.Tensor((batch, queries, heads, group, width), storage),
        k: T.Tensor((batch, heads, keys, width), storage),
        v: T.Tensor((batch, heads, keys, width), storage),
        words: T.Tensor((batch, tiles, key_tiles, KEYS), "int32"),
        y: T.Tensor((batch, tiles, tokens, heads, group, width), storage),
        scale: T.float32,
    ) -> None:
        with target.grid(tiles, heads, batch) as (tile, head, b):
            target.await_inputs()
            query = target.tile((width, lanes), "float32")
            sums = target.tile((width, lanes), "float32")
            staged = target.tile((KEYS, width), "float32")
            scores = target.tile(((kept + 1) * KEYS, lanes), "float32")
            weights = target.tile((KEYS, lanes), "float32")
            largest = target.tile((lanes,), "float32")
            total = target.tile((lanes,), "float32")
            bit = target.tile((lanes,), "int32")
            clear(staged)
            clear(scores)
            clear(weights)
            clear(sums)
            for d in target.rows(width):
                for lane in target.columns(lanes):
                    token = T.min(tile * tokens + lane // group, queries - 1)
                    query[d, lane] = widen(q[b, token, head, lane % group, d])
            for lane in target.lanes(lanes):
                largest[lane] = T.float32(-math.inf)
                total[lane] = 0.0
                bit[lane] = 1 << T.min(lane // group, tokens - 1)
            present = T.cast((T.int64(1) << T.min(tokens, queries - tile * tokens)) - 1, "int32")
            target.barrier()

            for sweep, key_tile in T.grid(2, key_tiles):
                seen_by = [words[b, tile, key_tile, j] for j in range(KEYS)]
                anyone = reduce(or_, seen_by)
                if anyone != 0:
                    first = T.min(key_tile, kept) * KEYS
                    if sweep == 0 or key_tile >= kept:
                        load(staged, k, b, head, key_tile)
                        multiply(scores, first, staged, query)
                    if sweep == 0:
                        for j in T.serial(KEYS):
                            for lane in target.lanes(lanes):
                                sees, score = words[b, tile, key_tile, j] & bit[lane], scores[first + j, lane] * scale
                                largest[lane] = T.max(T.Select(sees != 0, score, T.float32(-math.inf)), largest[lane])
                    else:
                        for j in target.rows(KEYS):
                            for lane in target.columns(lanes):
                                sees, score = words[b, tile, key_tile, j] & bit[lane], scores[first + j, lane] * scale
                                shifted = score - largest[lane]
                                weights[j, lane] = T.Select(sees != 0, exp(shifted), HIDDEN)
                        load(staged, v, b, head, key_tile)
                        for j in T.serial(KEYS):
                            for lane in target.lanes(lanes):
                                total[lane] += T.Select(weights[j, lane] == HIDDEN, 0.0, weights[j, lane])
                        everyone = reduce(and_, seen_by)
                        if everyone == present:
                            add_values(sums, staged, weights, False)
                        else:
                            add_values(sums, staged, weights, True)
                    target.barrier()

            for d in target.rows(width):
                for lane in target.columns(lanes):
                    sums[d, lane] /= T.Select(total[lane] == 0.0, 1.0, total[lane])  # a padding token may see no key
            target.barrier()
            for i, member in T.grid(tokens, group):
                for d in target.lanes(width):
                    y[b, tile, i, head, member, d] = narrow(sums[d, i * group + member], storage)

    return attention
