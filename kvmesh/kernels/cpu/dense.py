"""The ops that treat each row alike. Each function does one task of its op; see `tape.py`."""

import numpy as np

from kvmesh.kernels.cpu.memory import (
    BFLOAT16,
    FLOAT32,
    as_float,
    fields,
    floats,
    ints,
    kernel,
    read,
)
from kvmesh.kernels.cpu.tile import PANEL, multiply
from kvmesh.kernels.cpu.vectors import LANES, exp, load, splat, store, total

ROW_BLOCK = 120  # rows of x that stay in the L2 cache while the weights stream past


@kernel
def linear(args: int, task: int) -> None:
    """One block of rows times a few panels. The weights are [panels, depth, PANEL]."""
    x, x_stride, rows, depth, w, kind, bias, out, panels, per_task = fields(args, 10)
    block, group = divmod(task, -(-panels // per_task))
    row, width = block * ROW_BLOCK, panels * PANEL
    panel_bytes = depth * PANEL * (4 if kind == FLOAT32 else 2)
    for panel in range(group * per_task, min((group + 1) * per_task, panels)):
        multiply(
            (min(ROW_BLOCK, rows - row), depth, kind),
            (x + 4 * row * x_stride, x_stride),
            (w + panel * panel_bytes, PANEL),
            (bias + 4 * panel * PANEL if bias else 0, 0),
            (out + 4 * (row * width + panel * PANEL), width),
        )


@kernel
def embed(args: int, row: int) -> None:
    """Read a token's row back out of the panels, so that a tied head needs no second copy."""
    tokens, first, w, kind, count, width, out = fields(args, 7)
    index = ints(tokens)[row] - first
    panel, lane = divmod(index, PANEL)
    if kind == BFLOAT16:
        lane = 2 * (lane % (PANEL // 2)) + lane // (PANEL // 2)
    for k in range(width):
        value = read(w, (panel * width + k) * PANEL + lane, kind) if 0 <= index < count else 0
        floats(out)[row * width + k] = value


@kernel
def take(args: int, row: int) -> None:
    x, x_stride, rows, width, out = fields(args, 5)
    source = x + 4 * ints(rows)[row] * x_stride
    for i in range(0, width, LANES):
        store(out + 4 * row * width, i, width, load(source, i, width, 0))


@kernel
def norm(args: int, task: int) -> None:
    x, x_stride, residual, residual_stride, weight, eps, rows, width, out, per_task = fields(
        args, 10
    )
    for row in range(task * per_task, min((task + 1) * per_task, rows)):
        source = x + 4 * row * x_stride
        summed = residual + 4 * row * residual_stride if residual else source
        squares = splat(0)
        for i in range(0, width, LANES):
            value = load(source, i, width, 0)
            if residual:
                value = value + load(summed, i, width, 0)
                store(summed, i, width, value)
            squares = squares + value * value
        scale = 1 / np.sqrt(total(squares) / width + as_float(eps))
        for i in range(0, width, LANES):
            value = load(summed, i, width, 0) * scale * load(weight, i, width, 0)
            store(out + 4 * row * width, i, width, value)


@kernel
def gate(args: int, task: int) -> None:
    x, x_stride, rows, width, out, per_task = fields(args, 6)
    for row in range(task * per_task, min((task + 1) * per_task, rows)):
        source = x + 4 * row * x_stride
        for i in range(0, width, LANES):
            gates = load(source, i, width, 0)
            value = gates / (1 + exp(0 - gates)) * load(source + 4 * width, i, width, 0)
            store(out + 4 * row * width, i, width, value)
