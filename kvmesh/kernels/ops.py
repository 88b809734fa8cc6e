"""The ops that a model is made of, and the tensors that describe a step to them.

Activations are [rows, width] with contiguous rows; the stride between rows may exceed the width.
Index tensors are int32. No op reads a tensor's values on the host, so a step can be captured once
and replayed on new contents of the same input tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, packed end to end.

    Sequence s owns rows starts[s] to starts[s + 1], which are the last of its lengths[s] tokens.
    Its token p lives in block tables[table_starts[s] + p // block_size]. Padding is a sequence of
    one token in block 0, which is never handed out.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset: where the row's K and V go
    starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences]
    table_starts: Tensor  # [sequences]
    tables: Tensor  # the sequences' block tables, end to end; may run on past the last
    decodes: int  # this many sequences come first and have one row each
    longest_chunk: int  # the most rows of any later sequence, or 0 if there is none


@dataclass(frozen=True)
class Sampling:
    """How to choose a token from each row of logits. Every field has one entry a row."""

    temperature: Tensor  # float32; 0 is greedy, and anything else is at least 1e-5
    top_k: Tensor  # 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    keys: Tensor  # [rows, 2], a hash of the seed and the position


class Sampled(NamedTuple):
    tokens: Tensor  # int32, always within the vocabulary
    logprobs: Tensor  # float32, of the chosen token under the raw logits
    normalizers: Tensor  # float32, logsumexp of the raw logits; not finite if a logit is NaN


@dataclass(frozen=True)
class Matrix:
    """A [rows, columns] weight, laid out as its back end likes."""

    data: Tensor
    rows: int
    columns: int


class Ops(ABC):
    """A back end. `dtype` is the KV cache's, and `activation_dtype` that of what flows."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def matrix(self, weight: Tensor) -> Matrix:
        """Prepare a checkpoint's [outputs, inputs] tensor for `linear` and `embed`."""
        return Matrix(weight.to(self.device, self.dtype).contiguous(), *weight.shape)

    def vector(self, weight: Tensor) -> Tensor:
        """Prepare a checkpoint's bias or norm weight."""
        return weight.to(self.device, self.activation_dtype, copy=True)

    def cache(self, layers: int, blocks: int, heads: int, block_size: int, size: int) -> Tensor:
        """Uninitialised KV pages: [layers, K or V, blocks, heads, block_size, head size].

        The order within one head's page is the back end's own: read it with `gather`.
        """
        shape = (layers, 2, blocks, heads, block_size, size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def empty(self, *shape: int) -> Tensor:
        """Room for activations that `defer`red work will fill."""
        return torch.empty(shape, dtype=self.activation_dtype, device=self.device)

    def run(self, step: Callable[[], T]) -> T:
        """Run a function made of ops, once. Its result is valid until the next run or replay."""
        return step()

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Bind a function's ops, and return what replays them as `run` would."""
        return step

    def defer(self, work: Callable[..., object], *activations: Tensor) -> None:
        """Call something that is not an op, such as a collective, in its turn among the ops."""
        work(*activations)

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        """Row `token - first` of the table for each token, or zeros if it has no such row."""

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    @abstractmethod
    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of x + residual, and that sum. `residual` may be overwritten."""

    @abstractmethod
    def gate(self, x: Tensor) -> Tensor:
        """silu(first half of each row) * second half."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, angles: Tensor, pages: Tensor, batch: Batch) -> Tensor:
        """Turn Q and K by their positions, write K and V to one layer's pages, and return Q.

        A row of `qkv` is all query heads, then the K heads, then the V heads; it may be
        overwritten. `angles` is float32 [positions, head size]: cosines, then sines. Element i of
        a head pairs with element i + head size / 2.
        """

    @abstractmethod
    def attend(self, q: Tensor, pages: Tensor, batch: Batch, scale: float) -> Tensor:
        """Causal attention of [rows, heads * head size] queries over one layer's pages.

        Consecutive query heads share a KV head. Slots that hold no token may contain NaN.
        """

    @abstractmethod
    def sample(self, logits: Tensor, sampling: Sampling) -> Sampled:
        """Choose a token for each row. `reference.py` states the filters and the noise."""

    @abstractmethod
    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        """Copy tokens into `out`, contiguous [layers, K or V, tokens, heads, head size].

        `cache` is the cache or a slice of its layers and heads. Unlike the ops above, this and
        `scatter` run at once and may be called from any thread.
        """

    @abstractmethod
    def scatter(self, cache: Tensor, slots: Tensor, values: Tensor) -> None:
        """The inverse of `gather`."""
