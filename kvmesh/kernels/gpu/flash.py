"""The inner loop of both attention kernels: an online softmax over paged keys and values."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
# Triton shares a loop's stages between dependent loads: block numbers get two, K and V two more.
STAGES = 5


def padded(size: int) -> int:
    """A head's width in a tile: a power of two, and no less than tensor cores take."""
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The state before any key: per query, the weighted values, top score and sum of weights."""
    return (
        tl.full([ROWS, WIDTH], 0, tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.full([ROWS], 0, tl.float32),
    )


@triton.jit
def fold_keys(
    state: tl.tuple,
    queries: tl.tensor,
    scale: tl.tensor,
    context: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold tokens `begin` to `end` of one sequence and KV head into the softmax, KEYS at a time.

    `queries` is [rows, padded SIZE]. `context` is the head's keys in block 0, its values there,
    and the sequence's block table. Each token looks up its own block, so KEYS need not suit BLOCK.
    Scores are in base 2: `scale` includes log2(e).

    Query r sees tokens up to `last_seen[r]`, and must see one of the first KEYS folded into it. If
    that is None, all see all, KEYS must divide the range, and the loop has no masks.
    """
    weighted, top, mass = state
    keys, values, table = context
    element = tl.arange(0, queries.shape[1])[None, :]
    for first in range(begin, end, KEYS):
        token = first + tl.arange(0, KEYS)
        if last_seen is None:
            block = tl.load(table + token // BLOCK)
            inside = element < SIZE
        else:
            # Slots past the end may hold NaN, which a weight of zero would not cancel.
            block = tl.load(table + token // BLOCK, token < end, 0)
            inside = (token < end)[:, None] & (element < SIZE)
        offset = block.to(tl.int64) * (KV_HEADS * BLOCK * SIZE) + token % BLOCK * SIZE
        key_tile = tl.load(keys + offset[:, None] + element, inside, 0.0)
        value_tile = tl.load(values + offset[:, None] + element, inside, 0.0)

        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
        if last_seen is not None:
            scores = tl.where(token[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        fade = tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(weights, 1)
        weighted = weighted * fade[:, None]
        weighted = tl.dot(weights.to(queries.dtype), value_tile, weighted, input_precision="ieee")
        top = new_top
    return weighted, top, mass
