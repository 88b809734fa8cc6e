"""A model's dimensions, and how a layout divides them among ranks."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from kvmesh.errors import StartupError

PROTOCOL_VERSION = 1  # of worker.proto
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
NO_PREFILL_POOL = (
    "a bidirectional model's prompt cannot run apart from its answer; use decode workers only"
)

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
ResidualForm = Literal["sequential", "parallel", "post_norm"]


@dataclass(frozen=True)
class Rotary:
    width: int  # of the part of each head that turns
    theta: float = 10000.0
    interleaved: bool = False  # neighbours pair up, rather than the two halves
    scaling: str = "default"  # or linear, llama3 or yarn
    factor: float = 1.0
    original_positions: int = 0
    # Within the original context, waves with fewer turns than the first are slowed by `factor`,
    # and those with more than the second are kept.
    turns: tuple[float, float] = (1.0, 1.0)
    round_ramp: bool = True
    magnitude: float = 1.0


@dataclass(frozen=True)
class Mixture:
    experts: int
    active: int
    mlp_size: int
    renormalise: bool
    dense_layers: tuple[int, ...] = ()
    shared_size: int = 0  # of an MLP that every token takes as well
    # With groups, the router is `ops.Grouping`, and not a softmax.
    groups: int = 0
    kept_groups: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class Diffusion:
    """The answer starts as mask tokens, which are settled a block at a time."""

    mask_token: int
    block: int
    bidirectional: bool  # every token sees all, rather than its own block and those before it
    smoothing: bool = False


@dataclass(frozen=True)
class ModelShape:
    """Everything by which the families differ. The defaults are Llama's."""

    family: str
    vocab_size: int
    hidden_size: int
    embedding_size: int  # if not the hidden size, there are projections in and out
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    tied: bool
    stored_dtype: str

    rotary: Rotary | None = None
    alibi: bool = False
    position_rows: int = 0  # of a learned table
    position_offset: int = 0  # the row of position 0
    windows: tuple[int, ...] = ()  # by layer, if any attends to a window; 0 is all

    block: ResidualForm = "sequential"
    layer_norm: bool = False  # centred and with a bias, rather than RMS
    shared_norm: bool = False  # a parallel block has one norm for both its branches
    head_norms: bool = False
    embedding_norm: bool = False
    final_norm: bool = True

    activation: Activation = "silu"
    gated: bool = True
    mixture: Mixture | None = None

    qkv_bias: bool = False
    attention_bias: bool = False  # on its output
    mlp_bias: bool = False
    head_bias: bool = False
    qkv_by_group: bool = False  # a fused QKV is stored as each KV head's queries, key and value

    diffusion: Diffusion | None = None

    @property
    def bidirectional(self) -> bool:
        return bool(self.diffusion and self.diffusion.bidirectional)

    @property
    def causal_block(self) -> int:
        """The tokens of a block-causal model's block, or 0 for any other model."""
        return self.diffusion.block if self.diffusion and not self.bidirectional else 0

    def mixture_of(self, layer: int) -> Mixture | None:
        return None if self.mixture and layer in self.mixture.dense_layers else self.mixture

    def tp_sizes(self) -> list[int]:
        return [
            tp
            for tp in range(1, self.heads + 1)
            if self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)
        ]

    def digest(self) -> str:
        """Equal in all processes that may join one mesh. What flags set can differ."""
        diffusion = self.diffusion and replace(self.diffusion, block=0, smoothing=False)
        described = PROTOCOL_VERSION, replace(self, max_positions=0, diffusion=diffusion)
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
    expert_mlp: range  # of every expert
    shared_mlp: range
    vocab: range


@dataclass(frozen=True)
class Layout:
    """A replica of `pp` stages of `tp` ranks each. Ranks are numbered stage by stage.

    With `sp`, that many such sets follow each other, and each takes a slice of every sequence.
    """

    tp: int = 1
    pp: int = 1
    sp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.sp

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
        if self.sp > 1 and not shape.bidirectional:
            raise StartupError(
                f"sp={self.sp} needs a bidirectional diffusion model; use --tp or --pp instead"
            )

    def shard(self, shape: ModelShape, rank: int) -> Shard:
        stage, tp_rank = divmod(rank % (self.tp * self.pp), self.tp)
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
            expert_mlp=_part(shape.mixture.mlp_size if shape.mixture else 0, tp_rank, self.tp),
            shared_mlp=_part(shape.mixture.shared_size if shape.mixture else 0, tp_rank, self.tp),
            vocab=range(tp_rank * vocab, (tp_rank + 1) * vocab),
        )


def parameters(shape: ModelShape, shard: Shard) -> int:
    """The matrix elements that a rank holds."""
    width = 0
    for layer in shard.layers:
        width += 2 * (len(shard.heads) + len(shard.kv_heads)) * shape.head_size
        if mixture := shape.mixture_of(layer):
            width += mixture.experts * (3 * len(shard.expert_mlp) + 1) + 3 * len(shard.shared_mlp)
        else:
            width += (2 + shape.gated) * len(shard.mlp)
    width += shard.first * shape.position_rows
    if shape.embedding_size != shape.hidden_size:
        width += (shard.first + shard.last) * shape.embedding_size
    tables = min(shard.first + shard.last, 2 - shape.tied)
    tables += bool(shard.last and shape.diffusion and shape.diffusion.smoothing)
    return width * shape.hidden_size + tables * len(shard.vocab) * shape.embedding_size


def _stage_layers(shape: ModelShape, stage: int, stages: int) -> range:
    """Even out the work: the last stage also runs the head, so it gets fewer layers."""
    mlp = shape.mixture.active * shape.mixture.mlp_size if shape.mixture else shape.mlp_size
    layer = 2 * (shape.heads + shape.kv_heads) * shape.head_size + (2 + shape.gated) * mlp
    head = 0.7 * shape.vocab_size / layer  # it skips prompts, and has no KV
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
