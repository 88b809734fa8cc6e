"""RMS norm and LayerNorm, fused with the residual and the bias that come before them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvmesh.kernels.ops import Norm


def normalise(
    x: Tensor, residual: Tensor | None, norm: Norm, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    # Not in place: threads that hold copies of one element would race, and it saves no traffic.
    total = torch.empty_like(out) if residual is not None and bias is None else None
    tile = triton.next_power_of_2(width)
    _norm[(rows,)](
        x,
        x.stride(0),
        residual,
        0 if residual is None else residual.stride(0),
        bias,
        norm.weight,
        norm.bias,
        float(norm.eps),
        out,
        total,
        CENTRED=norm.centred,
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    if total is not None:
        return out, total
    return out, x if residual is None else residual


@triton.jit
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """total = x + residual + bias and out = norm(total) * weight + shift, all [rows, WIDTH].

    `residual`, `bias`, `shift` and `total` may be None. A program keeps one whole row in registers,
    so the variance is taken about the mean at no cost. The sum is rounded before it is normed, so
    that the norm sees what the next layer's residual holds.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    rounded = values.to(out.dtype.element_ty)
    if total is not None:
        tl.store(total + row * WIDTH + columns, rounded, inside)
    values = rounded.to(tl.float32)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    if shift is not None:
        values += tl.load(shift + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, inside)
