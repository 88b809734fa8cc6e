"""A step's inputs as one array of int32s: one copy to the device, one message to other ranks."""

import itertools
from collections.abc import Sequence as Items
from functools import lru_cache

import numpy as np

from kvmesh.engine.commands import Step, StepShape
from kvmesh.request import SamplingParams
from kvmesh.scheduler.sequence import Chunk

GREEDY_BELOW = 1e-5  # lower temperatures would overflow the logits
_PADDING = SamplingParams(max_tokens=1, temperature=0)


@lru_cache(maxsize=1024)
def sections(rows: int, sequences: int, samples: int) -> dict[str, slice]:
    """Where each input lies. All start on 16 bytes; the tables, of any length, come last."""
    sizes = {
        **dict.fromkeys(("tokens", "positions", "slots"), rows),
        "starts": sequences + 1,
        **dict.fromkeys(("lengths", "table_starts"), sequences),
        **dict.fromkeys(("sample_rows", "temperature", "top_k", "top_p", "min_p"), samples),
        "keys": 2 * samples,
    }
    found, start = {}, 0
    for name, size in sizes.items():
        found[name] = slice(start, start + size)
        start += -(-size // 4) * 4
    return {**found, "tables": slice(start, None)}


class Packer:
    """`graph_sizes` are the batch sizes that have graphs; decode steps are padded up to one."""

    def __init__(self, block_size: int, graph_sizes: Items[int] = ()) -> None:
        self._block_size = block_size
        self._graph_sizes = graph_sizes
        self._sampled: dict[int, int] = {}  # by key, its place among the last step's samples

    def pack(self, number: int, chunks: list[Chunk]) -> Step:
        """The chunks of one token must come first."""
        sequences, firsts, ends, samples = map(list, zip(*chunks, strict=True))
        sampling = [sequence.sampling for sequence in itertools.compress(sequences, samples)]
        tokens: list[int] = []
        for sequence, start, end, _ in chunks:
            tokens += sequence.tokens[start:end] or [-1 - self._sampled[sequence.key]]
        sampled = (sequence.key for sequence in itertools.compress(sequences, samples))
        self._sampled = dict(zip(sampled, itertools.count()))
        tables = [sequence.blocks.tobytes() for sequence in sequences]

        if len(tokens) == len(sampling):
            size = next((size for size in self._graph_sizes if size >= len(tokens)), len(tokens))
            padding = size - len(chunks)
            tokens, firsts, ends = (
                tokens + [0] * padding,
                firsts + [0] * padding,
                ends + [1] * padding,
            )
            samples, sampling = samples + [True] * padding, sampling + [_PADDING] * padding
            tables += [bytes(4)] * padding
        lengths, samples_mask = np.array(ends), np.array(samples)
        counts = lengths - np.array(firsts)
        inputs = {"tokens": tokens, **self._locate(counts, lengths, tables)}
        inputs["sample_rows"] = inputs["starts"][1:][samples_mask] - 1
        inputs |= _sampling_inputs(sampling, lengths[samples_mask])

        decodes = int(np.cumprod(counts == 1).sum())
        longest = int(counts[decodes:].max(initial=0))
        layout = sections(len(tokens), len(counts), len(sampling))
        packed = np.zeros(layout["tables"].start + len(inputs["tables"]), np.int32)
        for name, section in layout.items():
            packed[section] = inputs[name]
        return Step(
            number,
            StepShape(len(tokens), len(counts), len(sampling), decodes, longest),
            packed.tobytes(),
            fed=min(tokens) < 0,
            top_rows=tuple(row for row, params in enumerate(sampling) if params.top_logprobs),
            exports=tuple((s.key, start, end) for s, start, end, _ in chunks if s.fill),
        )

    def _locate(self, counts: np.ndarray, lengths: np.ndarray, tables: list[bytes]) -> dict:
        starts = np.concatenate([[0], counts.cumsum()])
        sizes = np.array([len(table) for table in tables]) // 4
        table_starts = sizes.cumsum() - sizes
        blocks = np.frombuffer(b"".join(tables), np.int32)
        positions = np.arange(starts[-1]) + (lengths - starts[1:]).repeat(counts)
        index, offset = np.divmod(positions, self._block_size)
        return {
            "positions": positions,
            "slots": blocks[table_starts.repeat(counts) + index] * self._block_size + offset,
            "starts": starts,
            "lengths": lengths,
            "table_starts": table_starts,
            "tables": blocks,
        }


def _sampling_inputs(sampling: list[SamplingParams], positions: np.ndarray) -> dict:
    def bits(values: list[float]) -> np.ndarray:
        return np.minimum(values, 1e30).astype(np.float32).view(np.int32)

    seeds = np.array([params.seed for params in sampling], np.int64).view(np.uint64)
    return {
        "temperature": bits([p.temperature * (p.temperature >= GREEDY_BELOW) for p in sampling]),
        "top_k": np.maximum([params.top_k for params in sampling], 0),
        "top_p": bits([max(params.top_p, 1e-30) for params in sampling]),
        "min_p": bits([params.min_p for params in sampling]),
        "keys": _mix(_mix(seeds) + positions.astype(np.uint64)).view(np.int32),
    }


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
