"""The cpu back end. Arithmetic is float32, and a row's bits never depend on its neighbours.

These methods only describe work: each adds one op to a tape (`tape.py`), which Numba kernels play.
"""

import struct
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.kernels.cpu import attention, memory, tape
from kvmesh.kernels.cpu.arena import Arena
from kvmesh.kernels.cpu.dense import ROW_BLOCK
from kvmesh.kernels.cpu.recording import Buffers, Recording
from kvmesh.kernels.cpu.tile import PANEL
from kvmesh.kernels.ops import Batch, Matrix, Ops, Sampled, Sampling, T

_KINDS = {
    torch.float32: memory.FLOAT32,
    torch.bfloat16: memory.BFLOAT16,
    torch.float16: memory.FLOAT16,
}
_ROWS_PER_TASK = 8
_LINEAR_TASKS_PER_THREAD = 4  # few enough for long reads, and enough to even out


class CpuOps(Ops):
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self._threads = threads
        self._crew = tape.Crew(threads)
        self._arena = Arena()
        self._buffers: Buffers = {}
        self._recording: Recording | None = None

    def matrix(self, weight: Tensor) -> Matrix:
        """Pack as [panels, inputs, PANEL]. For float32, 16-bit weights are widened only in use."""
        rows, columns = weight.shape
        keep = self.dtype == torch.float32 and weight.dtype in _KINDS
        weight = weight.to(weight.dtype if keep else self.dtype)
        if rows % PANEL:
            weight = F.pad(weight, (0, 0, 0, -rows % PANEL))
        halves = weight.reshape(-1, 2, PANEL // 2, columns)
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        panels = halves.permute(order)
        packed = self._arena.empty(panels.shape, weight.dtype).copy_(panels)
        return Matrix(packed.view(-1, columns, PANEL), rows, columns)

    def vector(self, weight: Tensor) -> Tensor:
        """Leave room after it, since a bias is read in whole panels."""
        return F.pad(weight.float(), (0, PANEL))[: len(weight)]

    def empty(self, *shape: int) -> Tensor:
        return self._recording.empty(shape) if self._recording else super().empty(*shape)

    def run(self, step: Callable[[], T]) -> T:
        return self.capture(step)()

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        self._recording = recording = Recording(self._crew, self._buffers)
        try:
            result = step()
        finally:
            self._recording = None
        parts = recording.finish()

        def replay(inputs: object = step) -> T:  # the tapes point into what `step` refers to
            for part in parts:
                part()
            return result

        return replay

    def defer(self, work: Callable[..., object], *activations: Tensor) -> None:
        if self._recording:
            self._recording.defer(work, activations)
        else:
            work(*activations)

    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        out = self.empty(len(tokens), table.columns)
        stored = table.data, _KINDS[table.data.dtype], table.rows, table.columns
        self._add(tape.EMBED, len(tokens), tokens, first, *stored, out)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self.empty(len(rows), x.shape[1])
        self._add(tape.TAKE, len(rows), x, x.stride(0), rows, x.shape[1], out)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        rows, panels = x.shape[0], weight.data.shape[0]
        out = self.empty(rows, panels * PANEL)
        per_task = min(_parts(panels, self._threads * _LINEAR_TASKS_PER_THREAD), 32)
        tasks = _parts(rows, ROW_BLOCK) * _parts(panels, per_task)
        stored = weight.columns, weight.data, _KINDS[weight.data.dtype]
        self._add(tape.LINEAR, tasks, x, x.stride(0), rows, *stored, bias, out, panels, per_task)
        return out[:, : weight.rows]

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out = self.empty(*x.shape)
        total = x if residual is None else residual
        inputs = x, x.stride(0), residual, total.stride(0), weight, _bits(eps)
        tasks = _parts(x.shape[0], _ROWS_PER_TASK)
        self._add(tape.NORM, tasks, *inputs, *x.shape, out, _ROWS_PER_TASK)
        return out, total

    def gate(self, x: Tensor) -> Tensor:
        out = self.empty(x.shape[0], x.shape[1] // 2)
        tasks = _parts(x.shape[0], _ROWS_PER_TASK)
        self._add(tape.GATE, tasks, x, x.stride(0), *out.shape, out, _ROWS_PER_TASK)
        return out

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, pages: Tensor, batch: Batch) -> Tensor:
        _, _, kv_heads, _, size = pages.shape
        heads = qkv.shape[1] // size - 2 * kv_heads
        inputs = qkv, qkv.stride(0), heads, angles, batch.positions, batch.slots
        self._add(tape.ROTATE, qkv.shape[0], *_describe(pages), *inputs)
        return qkv[:, : heads * size]

    def attend(self, q: Tensor, pages: Tensor, batch: Batch, scale: float) -> Tensor:
        _, _, kv_heads, _, size = pages.shape
        group = q.shape[1] // (kv_heads * size)
        self._crew.reserve(attention.scratch_floats(group, size))
        out = self.empty(*q.shape)
        chunks = _parts(batch.longest_chunk, attention.QUERY_TOKENS)
        tasks = kv_heads * (batch.decodes + (len(batch.lengths) - batch.decodes) * chunks)
        queries = q, q.stride(0), group, _bits(scale), out, chunks
        layout = batch.starts, batch.lengths, batch.table_starts, batch.tables, batch.decodes
        self._add(tape.ATTEND, tasks, *_describe(pages), *queries, *layout)
        return out

    def sample(self, logits: Tensor, sampling: Sampling) -> Sampled:
        rows, size = logits.shape
        self._crew.reserve(2 * size)
        out = Sampled(self.empty(rows).view(torch.int32), self.empty(rows), self.empty(rows))
        filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._add(tape.SAMPLE, rows, logits, logits.stride(0), size, *filters, sampling.keys, *out)
        return out

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        _copy_tokens(cache, slots, out, inward=False)

    def scatter(self, cache: Tensor, slots: Tensor, values: Tensor) -> None:
        _copy_tokens(cache, slots, values, inward=True)

    def _add(self, *fields: Tensor | int | None) -> None:
        if self._recording:
            self._recording.add(_op(*fields))
        else:
            self._crew.play(tape.assemble([_op(*fields)]))


def _copy_tokens(cache: Tensor, slots: Tensor, staging: Tensor, inward: bool) -> None:
    layout = cache.data_ptr(), *cache.stride()[:3], *cache.shape[3:]
    tokens = slots, len(slots), staging, cache.element_size(), inward
    tape.play_alone(tape.assemble([_op(tape.COPY_TOKENS, 2 * len(cache), *layout, *tokens)]))


def _op(*fields: Tensor | int | None) -> tuple[int, ...]:
    return tuple(f if isinstance(f, int) else 0 if f is None else f.data_ptr() for f in fields)


def _describe(pages: Tensor) -> tuple[int, ...]:
    values = pages.data_ptr() + pages.stride(0) * pages.element_size()
    return pages.data_ptr(), values, _KINDS[pages.dtype], *pages.shape[2:]


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
