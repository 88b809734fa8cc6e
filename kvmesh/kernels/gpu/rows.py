"""Kernels that treat each row alone: row look-up, RMS norm and the gated activation.

Memory bounds them all, so each reads and writes an element once, 16 bytes to a thread. Rows are on
the grid's first axis, the only one that may pass 65,535.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


def look_up(table: Tensor, indices: Tensor, first: int) -> Tensor:
    count, width = table.shape
    out = table.new_empty(len(indices), width)
    tile = min(_TILE, triton.next_power_of_2(width))
    _look_up[len(indices), triton.cdiv(width, tile)](
        table, table.stride(0), indices, first, count, out, WIDTH=width, TILE=tile
    )
    return out


@triton.jit(do_not_specialize=["first", "count"])
def _look_up(
    table: tl.tensor,
    stride: tl.tensor,
    indices: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[r] = table[indices[r] - first], or zeros if the [count, WIDTH] table has no such row.

    A program copies TILE columns of one row.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = tl.load(indices + row).to(tl.int64) - first
    held = tl.where((source >= 0) & (source < count), WIDTH, 0)
    values = tl.load(table + source * stride + columns, columns < held, 0.0)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    # Not in place: threads that hold copies of one element would race, and it saves no traffic.
    total = x if residual is None else torch.empty_like(out)
    tile = triton.next_power_of_2(width)
    _norm[(rows,)](
        x,
        x.stride(0),
        residual,
        0 if residual is None else residual.stride(0),
        weight,
        float(eps),
        out,
        total,
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out, total


@triton.jit
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """total = x + residual and out = rms_norm(total) * weight, all [rows, WIDTH].

    A program keeps one whole row in registers. The sum is rounded before it is normed, so that the
    norm sees what the next layer's residual holds.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + columns, rounded, inside)
        values = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * scale * gains, inside)


def gate(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    tile = min(_TILE, triton.next_power_of_2(width))
    _gate[rows, triton.cdiv(width, tile)](x, x.stride(0), out, WIDTH=width, TILE=tile)
    return out


@triton.jit
def _gate(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """out = silu(x[:, :WIDTH]) * x[:, WIDTH:]. A program makes TILE columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gates = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(x + row * stride + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates / (1 + tl.exp(-gates)) * ups, inside)
