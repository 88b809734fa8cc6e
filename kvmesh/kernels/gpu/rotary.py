"""Rotary position embedding, fused with the write of K and V to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from kvmesh.kernels.ops import Batch


def rotate_and_store(qkv: Tensor, angles: Tensor, pages: Tensor, batch: Batch) -> Tensor:
    _, _, kv_heads, block_size, size = pages.shape
    rows, all_heads = qkv.shape[0], qkv.shape[1] // size
    heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(rows, heads * size)
    pairs = triton.next_power_of_2(size // 2)
    tile = min(max(1024 // pairs, 1), triton.next_power_of_2(all_heads))
    _rotate_and_store[rows, triton.cdiv(all_heads, tile)](
        qkv,
        qkv.stride(0),
        angles,
        batch.positions,
        batch.slots,
        q,
        pages,
        pages.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK=block_size,
        SIZE=size,
        TILE=tile,
        PAIRS=pairs,
    )
    return q


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    stride: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q: tl.tensor,
    pages: tl.tensor,
    to_values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Send qkv [rows, HEADS + 2 * KV_HEADS, SIZE] to q [rows, HEADS, SIZE] and to the pages.

    Pages are [K or V, blocks, KV_HEADS, BLOCK, SIZE]. A program takes TILE heads of one row,
    whatever their kind, as two [TILE, PAIRS] halves, so that one thread holds both of a pair.
    """
    HALF: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    source = qkv + row * stride + head * SIZE + pair
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    slot = tl.load(slots + row)
    angle = angles + tl.load(positions + row).to(tl.int64) * SIZE + pair
    cos = tl.load(angle, pair < HALF, 0.0)
    sin = tl.load(angle + HALF, pair < HALF, 0.0)
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)

    target = q + (row * HEADS + head) * SIZE + pair
    tl.store(target, new_low, inside & is_query)
    tl.store(target + HALF, new_high, inside & is_query)

    side = is_value.to(tl.int32)
    page = (slot // BLOCK).to(tl.int64) * KV_HEADS + head - HEADS - side * KV_HEADS
    target = pages + side * to_values + (page * BLOCK + slot % BLOCK) * SIZE + pair
    tl.store(target, new_low, inside & ~is_query)
    tl.store(target + HALF, new_high, inside & ~is_query)
