"""Loading one rank's part of each weight."""

import zlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.kernels.ops import Matrix, Ops
from kvmesh.models.families import FAMILIES
from kvmesh.models.sources import Source
from kvmesh.shapes import ModelShape, Shard

_CHECKSUM_ELEMENTS = 1 << 20  # at a time, to bound the memory that widening takes


class Linear(NamedTuple):
    weight: Matrix
    bias: Tensor | None


class Weights:
    """A weight's axes are named, and the shard says which range of each axis this rank holds."""

    def __init__(self, source: Source, shape: ModelShape, shard: Shard, ops: Ops) -> None:
        self._source = source
        self._shape = shape
        self._shard = shard
        self._ops = ops
        self._modules = FAMILIES[shape.family].weights
        self._tables: dict[str, Matrix] = {}
        size = shape.head_size
        self._axes = {
            "hidden": (shape.hidden_size, range(shape.hidden_size)),
            "q": (shape.heads * size, range(shard.heads.start * size, shard.heads.stop * size)),
            "kv": (
                shape.kv_heads * size,
                range(shard.kv_heads.start * size, shard.kv_heads.stop * size),
            ),
            "mlp": (shape.mlp_size, shard.mlp),
            "vocab": (shape.vocab_size, shard.vocab),
        }
        # By tensor and offset. Over a replica's distinct keys they add up alike in any layout.
        self.checksums: dict[str, int] = {}

    def norm(self, role: str, layer: int = 0) -> Tensor:
        return self._ops.vector(self._stack(role, layer, "weight", ("hidden",)))

    def linear(
        self, role: str, layer: int, outputs: tuple[str, ...], inputs: str, biased: bool
    ) -> Linear:
        weight = self._ops.matrix(self._stack(role, layer, "weight", outputs, inputs))
        # Where the inputs are split, the ranks' results are summed: only one may add the bias.
        if biased and (inputs == "hidden" or self._shard.tp_rank == 0):
            return Linear(weight, self._ops.vector(self._stack(role, layer, "bias", outputs)))
        return Linear(weight, None)

    def table(self, role: str) -> Matrix:
        """The embedding or the head. If they are tied, one that is not stored is the other."""
        names = {key: f"{self._modules[key][0]}.weight" for key in ("embedding", "head")}
        name = names[role]
        if self._shape.tied and not self._source.has(name):
            name = names["head" if self._source.has(names["head"]) else "embedding"]
        if name not in self._tables:
            rows = self._read(name, "vocab", "hidden")
            if missing := len(self._shard.vocab) - len(rows):
                rows = F.pad(rows, (0, 0, 0, missing))
            self._tables[name] = self._ops.matrix(rows)
        return self._tables[name]

    def _stack(
        self, role: str, layer: int, kind: str, outputs: tuple[str, ...], *inputs: str
    ) -> Tensor:
        parts = [
            self._read(f"{module.format(layer)}.{kind}", axis, *inputs)
            for module, axis in zip(self._modules[role], outputs, strict=True)
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read(self, name: str, *axes: str) -> Tensor:
        shape, held = zip(*(self._axes[axis] for axis in axes), strict=True)
        part = tuple(
            slice(min(own.start, size), min(own.stop, size))
            for own, size in zip(held, shape, strict=True)
        )
        tensor = self._source.read(name, shape, part).to(self._ops.device)
        origin = [axis.start for axis in part]
        if tensor.numel():
            self.checksums[f"{name}{origin}"] = _checksum(name, tensor, *origin)
        return tensor


def _checksum(name: str, tensor: Tensor, row: int, column: int = 0) -> int:
    """The sum of each element's bits times odd hashes of its row and its column, modulo 2^64."""
    bits = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)
    bits = bits.reshape(len(bits), -1)
    by_row = _odd_hashes(row + (zlib.crc32(name.encode()) << 24), len(bits), bits.device)
    by_column = _odd_hashes(column, bits.shape[1], bits.device)
    step = max(1, _CHECKSUM_ELEMENTS // bits.shape[1])
    row_sums = torch.cat([rows.long().mul_(by_column).sum(1) for rows in bits.split(step)])
    return int((row_sums * by_row).sum())


def _odd_hashes(first: int, count: int, device: torch.device) -> Tensor:
    x = torch.arange(first + 1, first + count + 1, device=device) * 0x2545F4914F6CDD1D
    return (x ^ (x >> 29)) * 0x5851F42D4C957F2D | 1
