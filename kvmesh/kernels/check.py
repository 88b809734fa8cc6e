"""A quick comparison of a back end with the reference, on the machine at hand."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvmesh.errors import first_line
from kvmesh.kernels.ops import Batch, Ops, Sampling
from kvmesh.kernels.reference import ReferenceOps

_WIDTH, _HEADS, _KV_HEADS, _SIZE, _BLOCK = 320, 6, 2, 64, 16
_TABLES = [[5, 2, 7], [1, 6, 3, 4]]
_SPANS = [range(40, 41), range(9, 60)]  # a decode, and a chunk on a history


class _Trial:
    """Gives each back end the same inputs, exact in any 16-bit type."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        values = torch.randint(-64, 64, shape, generator=self._generator) / 64
        return values.to(self.ops.device, self.ops.activation_dtype)

    def ints(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)

    def batch(self) -> Batch:
        rows = [(table, p) for table, span in zip(_TABLES, _SPANS, strict=True) for p in span]
        return Batch(
            tokens=self.ints([0] * len(rows)),
            positions=self.ints([p for _, p in rows]),
            slots=self.ints([table[p // _BLOCK] * _BLOCK + p % _BLOCK for table, p in rows]),
            starts=self.ints([0, 1, len(rows)]),
            lengths=self.ints([span.stop for span in _SPANS]),
            table_starts=self.ints([0, len(_TABLES[0])]),
            tables=self.ints([block for table in _TABLES for block in table]),
            decodes=1,
            longest_chunk=len(_SPANS[1]),
        )

    def cache(self) -> Tensor:
        cache = self.ops.cache(1, 8, _KV_HEADS, _BLOCK, _SIZE)
        values = self.random(1, 2, 8 * _BLOCK, _KV_HEADS, _SIZE).to(cache.dtype)
        self.ops.scatter(cache, self.ints(list(range(8 * _BLOCK))), values)
        return cache

    def contents(self, cache: Tensor) -> Tensor:
        out = cache.new_empty(1, 2, 8 * _BLOCK, _KV_HEADS, _SIZE)
        self.ops.gather(cache, self.ints(list(reversed(range(8 * _BLOCK)))), out)
        return out


def _rotary(t: _Trial) -> Tensor:
    cache, batch = t.cache(), t.batch()
    qkv = t.random(len(batch.slots), (_HEADS + 2 * _KV_HEADS) * _SIZE)
    q = t.ops.rotate_and_store(qkv, t.random(64, _SIZE).float(), cache[0], batch)
    return torch.cat([q.flatten(), t.contents(cache).flatten()])


def _attention(t: _Trial) -> Tensor:
    batch = t.batch()
    return t.ops.attend(t.random(len(batch.slots), _HEADS * _SIZE), t.cache()[0], batch, 1.0)


def _sampling(t: _Trial) -> Tensor:
    temperature, top_p, min_p = (
        torch.tensor(values, device=t.ops.device)
        for values in ([0.0, 0.7, 1.0], [1.0, 0.5, 1.0], [0.0, 0.0, 0.3])
    )
    options = Sampling(temperature, t.ints([0, 0, 90]), top_p, min_p, t.ints([[1, 2]] * 3))
    tokens, logprobs, _ = t.ops.sample(4 * t.random(3, 3000), options)
    return torch.stack([tokens % 61, logprobs])  # of like size, so that either fault shows


_TRIALS: dict[str, Callable[[_Trial], Tensor]] = {
    "embed": lambda t: t.ops.embed(t.ops.matrix(t.random(50, _WIDTH)), t.ints([3, 99, 49]), 0),
    "take": lambda t: t.ops.take(t.random(9, _WIDTH), t.ints([8, 0, 3])),
    "linear": lambda t: t.ops.linear(t.random(19, _WIDTH), t.ops.matrix(t.random(70, _WIDTH))),
    "norm": lambda t: torch.cat(
        t.ops.norm(t.random(9, _WIDTH), t.random(9, _WIDTH), t.ops.vector(t.random(_WIDTH)), 1e-5)
    ),
    "gate": lambda t: t.ops.gate(t.random(9, 2 * _WIDTH)),
    "gather and scatter": lambda t: t.contents(t.cache()),
    "rotary": _rotary,
    "attention": _attention,
    "sampling": _sampling,
}


def check_kernels(ops: Ops) -> Iterator[tuple[str, bool, str]]:
    """For each kernel: its name, whether it passed, and its error relative to the largest value."""
    reference = ReferenceOps(torch.device("cpu"), torch.float32)
    tolerance = 1e-4 if ops.dtype == torch.float32 else 1e-2
    for name, trial in _TRIALS.items():
        expected = trial(_Trial(reference))
        try:
            difference = trial(_Trial(ops)).float().cpu() - expected
        except Exception as error:
            yield name, False, first_line(error)
            continue
        worst = float(difference.abs().max() / expected.abs().max())
        yield name, worst <= tolerance, f"relative error {worst:.1e}"
