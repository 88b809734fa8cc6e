"""Every op in plain torch, one sequence at a time: the judge of the other back ends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvmesh.kernels.ops import Batch, Matrix, Ops, Sampled, Sampling

_WORD = 0xFFFFFFFF


class ReferenceOps(Ops):
    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        rows = tokens.long() - first
        held = (rows >= 0) & (rows < table.rows)
        return torch.where(held[:, None], table.data[rows * held], 0)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows.long()]

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
        return normed.to(x.dtype), total

    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(x.dtype)

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, pages: Tensor, batch: Batch) -> Tensor:
        _, _, kv_heads, _, size = pages.shape
        heads = qkv.unflatten(1, (-1, size))
        cos, sin = angles[batch.positions.long(), None].chunk(2, dim=-1)
        low, high = heads[:, :-kv_heads].float().chunk(2, dim=-1)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
        keys_and_values = torch.stack([turned[:, -kv_heads:], heads[:, -kv_heads:]])
        self.scatter(pages[None], batch.slots, keys_and_values[None])
        return turned[:, :-kv_heads].flatten(1)

    def attend(self, q: Tensor, pages: Tensor, batch: Batch, scale: float) -> Tensor:
        _, _, kv_heads, block_size, size = pages.shape
        out = torch.empty_like(q)
        starts = batch.starts.tolist()
        for sequence, length in enumerate(batch.lengths.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            seen = torch.arange(length, device=q.device)
            blocks = batch.tables[batch.table_starts[sequence] + seen // block_size].long()
            keys, values = pages.transpose(2, 3)[:, blocks, seen % block_size].float()
            queries = q[rows].float().unflatten(1, (kv_heads, -1, size))
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            future = seen > batch.positions[rows, None]
            weights = scores.masked_fill(future, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
        return out

    def sample(self, logits: Tensor, sampling: Sampling) -> Sampled:
        logits = logits.float()
        greedy = sampling.temperature[:, None] == 0
        scaled = logits - logits.amax(-1, keepdim=True)
        scaled = scaled / torch.where(greedy, 1, sampling.temperature[:, None])
        noisy = scaled + gumbel_noise(sampling.keys, logits.shape[1])
        noisy = noisy.masked_fill(~kept_tokens(scaled, sampling), -torch.inf)
        tokens = torch.where(greedy, logits, noisy).argmax(-1)
        normalizers = logits.logsumexp(-1)
        chosen = logits.gather(1, tokens[:, None])[:, 0]
        return Sampled(tokens.int(), chosen - normalizers, normalizers)

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        size = cache.shape[4]
        out.copy_(cache.transpose(3, 4)[:, :, slots.long() // size, slots.long() % size])

    def scatter(self, cache: Tensor, slots: Tensor, values: Tensor) -> None:
        size = cache.shape[4]
        cache.transpose(3, 4)[:, :, slots.long() // size, slots.long() % size] = values


def kept_tokens(scaled: Tensor, sampling: Sampling) -> Tensor:
    """Apply top-k, then top-p, then min-p to logits whose maximum is 0.

    Each filter is a floor on the logit, so tokens that tie at a floor are all kept.
    """
    ranked = scaled.sort(-1, descending=True).values
    vocabulary = scaled.shape[1]
    count = torch.where(sampling.top_k > 0, sampling.top_k, vocabulary).clamp(max=vocabulary)
    ranked = ranked.masked_fill(ranked < ranked.gather(1, count.long()[:, None] - 1), -torch.inf)
    mass = ranked.double().softmax(-1)
    top_p = sampling.top_p[:, None]
    needed = (mass.cumsum(-1) - mass < top_p) | (top_p >= 1)
    floor = ranked.masked_fill(~needed | ranked.isinf(), torch.inf).amin(-1, keepdim=True)
    return (scaled >= floor) & (scaled >= sampling.min_p[:, None].log())


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """[rows, vocabulary] noise, from a 32-bit hash of the row's key and the token id.

    Small uniforms give the large noise, where float32 has its finest steps. That keeps the chances
    of rare tokens right.
    """
    words = keys.long() & _WORD
    ids = torch.arange(vocabulary, device=keys.device)
    bits = _mix((_mix(ids ^ words[:, :1]) + words[:, 1:]) & _WORD)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)
