"""The one decoder. A rank holds some of its layers, and its part of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kvmesh.kernels.ops import Batch, Ops
from kvmesh.logs import with_progress
from kvmesh.models.parallel import TensorGroup
from kvmesh.models.rotary import angle_table
from kvmesh.models.weights import Linear, Weights
from kvmesh.shapes import ModelShape, Shard

Stream = tuple[Tensor, Tensor | None]  # the last block's output, and the residual it is yet to join


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    mlp_in: Linear
    mlp_out: Linear

    @classmethod
    def load(cls, weights: Weights, shape: ModelShape, index: int) -> "Layer":
        return cls(
            weights.norm("attention_norm", index),
            weights.linear("qkv", index, ("q", "kv", "kv"), "hidden", shape.attention_bias),
            weights.linear("attention_out", index, ("hidden",), "q", shape.attention_bias),
            weights.norm("mlp_norm", index),
            weights.linear("mlp_in", index, ("mlp", "mlp"), "hidden", shape.mlp_bias),
            weights.linear("mlp_out", index, ("hidden",), "mlp", shape.mlp_bias),
        )


class Decoder:
    def __init__(
        self, shape: ModelShape, shard: Shard, weights: Weights, ops: Ops, group: TensorGroup
    ) -> None:
        self.shape = shape
        self.shard = shard
        self.ops = ops
        self._group = group
        if shard.first:
            self._embedding = weights.table("embedding")
        if shard.last:
            self._final_norm = weights.norm("final_norm")
            self._head = weights.table("head")
        indices = with_progress(shard.layers, "loading weights")
        self._layers = [Layer.load(weights, shape, index) for index in indices]
        self._angles = angle_table(shape.rotary, shape.head_size, shape.max_positions).to(
            ops.device
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self._group.sum(self.ops.embed(self._embedding, tokens, self.shard.vocab.start))

    def run_layers(
        self, x: Tensor, batch: Batch, cache: Tensor, on_kv: Callable[[int], None] | None = None
    ) -> Stream:
        """`on_kv` hears each layer's number as soon as that layer's KV is written."""
        ops, eps, residual = self.ops, self.shape.norm_eps, None
        for index, layer, pages in zip(self.shard.layers, self._layers, cache, strict=True):
            x, residual = ops.norm(x, residual, layer.attention_norm, eps)
            x = ops.rotate_and_store(ops.linear(x, *layer.qkv), self._angles, pages, batch)
            if on_kv:
                ops.defer(partial(on_kv, index))
            x = ops.attend(x, pages, batch, self.shape.head_size**-0.5)
            x = self._group.sum(ops.linear(x, *layer.attention_out))
            x, residual = ops.norm(x, residual, layer.mlp_norm, eps)
            x = ops.gate(ops.linear(x, *layer.mlp_in))
            x = self._group.sum(ops.linear(x, *layer.mlp_out))
        return x, residual

    def logits(self, stream: Stream, rows: Tensor) -> Tensor:
        x, _ = self.ops.norm(*stream, self._final_norm, self.shape.norm_eps)
        own = self.ops.linear(self.ops.take(x, rows), self._head)
        return self._group.join_columns(own)[:, : self.shape.vocab_size]
