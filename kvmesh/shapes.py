"""A model's dimensions, and how a layout divides them among ranks."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from kvmesh.errors import StartupError

PROTOCOL_VERSION = 1  # of worker.proto
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Rotary:
    theta: float
    kind: str = "default"  # or linear, or llama3
    factor: float = 1.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 1.0
    original_positions: int = 0


@dataclass(frozen=True)
class ModelShape:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rotary: Rotary
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    stored_dtype: str

    def tp_sizes(self) -> list[int]:
        return [
            tp
            for tp in range(1, self.heads + 1)
            if self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)
        ]

    def digest(self) -> str:
        """Equal in all processes that may join one mesh. Their length limits can differ."""
        described = PROTOCOL_VERSION, replace(self, max_positions=0)
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Shard:
    """What one rank holds. `vocab` is equally long on every rank, so it may run past the end."""

    stage: int
    tp_rank: int
    first: bool
    last: bool
    layers: range
    heads: range
    kv_heads: range
    mlp: range
    vocab: range


@dataclass(frozen=True)
class Layout:
    """A replica of `pp` stages of `tp` ranks each. Ranks are numbered stage by stage."""

    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def check(self, shape: ModelShape) -> None:
        if self.tp not in shape.tp_sizes():
            raise StartupError(
                f"tp={self.tp} does not divide {shape.heads} attention heads with "
                f"{shape.kv_heads} KV heads; use {_one_of(shape.tp_sizes())}"
            )
        if self.pp > shape.layers:
            raise StartupError(
                f"pp={self.pp} is more stages than the model's {shape.layers} layers; "
                f"use 1 to {shape.layers}"
            )

    def shard(self, shape: ModelShape, rank: int) -> Shard:
        stage, tp_rank = divmod(rank, self.tp)
        kv_head = tp_rank * shape.kv_heads // self.tp  # where ranks outnumber them, they are copied
        vocab = -(-shape.vocab_size // self.tp)
        return Shard(
            stage=stage,
            tp_rank=tp_rank,
            first=stage == 0,
            last=stage == self.pp - 1,
            layers=_stage_layers(shape, stage, self.pp),
            heads=_part(shape.heads, tp_rank, self.tp),
            kv_heads=range(kv_head, kv_head + max(1, shape.kv_heads // self.tp)),
            mlp=_part(shape.mlp_size, tp_rank, self.tp),
            vocab=range(tp_rank * vocab, (tp_rank + 1) * vocab),
        )


def layer_parameters(shape: ModelShape, heads: int, kv_heads: int, mlp: int) -> int:
    """The matrix elements of one layer, or of a rank's part of it."""
    return shape.hidden_size * (2 * (heads + kv_heads) * shape.head_size + 3 * mlp)


def _stage_layers(shape: ModelShape, stage: int, stages: int) -> range:
    """Even out the work: the last stage also runs the head, so it gets fewer layers."""
    layer = layer_parameters(shape, shape.heads, shape.kv_heads, shape.mlp_size)
    head = 0.7 * shape.vocab_size * shape.hidden_size / layer  # it skips prompts, and has no KV
    share = (shape.layers + head) / stages
    last = min(max(round(shape.layers - share * (stages - 1)), 1), shape.layers - stages + 1)
    if stage == stages - 1:
        return range(shape.layers - last, shape.layers)
    return _part(shape.layers - last, stage, stages - 1)


def _part(total: int, index: int, parts: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)


def _one_of(values: list[int]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
