"""Running a step on one rank. On a GPU nothing here waits for the device until `Pending.wait`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvmesh.engine.budget import Plan
from kvmesh.engine.commands import Samples, Step, StepShape
from kvmesh.engine.packing import sections
from kvmesh.kernels.ops import Batch, Sampled, Sampling
from kvmesh.kernels.streams import Mark
from kvmesh.models.decoder import Decoder, Stream
from kvmesh.models.parallel import Pipeline
from kvmesh.request import MAX_TOP_LOGPROBS


@dataclass(frozen=True)
class _Result:
    stream: Stream | None = None  # of any stage but the last
    logits: Tensor | None = None
    sampled: Sampled | None = None


@dataclass(frozen=True)
class Pending:
    """A step that has been launched, with its results on their way to the host."""

    mark: Mark
    results: list[Tensor]

    def wait(self) -> Samples | None:
        self.mark.wait()
        if not self.results:
            return None
        tokens, logprobs, normalizers, *top = (tensor.numpy() for tensor in self.results)
        logprobs = np.where(np.isfinite(normalizers), logprobs, np.nan)
        ids, values = (array.tolist() for array in top) if top else ([], [])
        return Samples(tokens.tolist(), logprobs.tolist(), ids, values)


class Runner:
    def __init__(
        self, plan: Plan, decoder: Decoder, blocks: int, pipeline: Pipeline | None = None
    ) -> None:
        shape, shard, block_size = decoder.shape, decoder.shard, plan.settings.block_size
        self.ops = ops = decoder.ops
        self.cache = ops.cache(
            len(shard.layers), blocks, len(shard.kv_heads), block_size, shape.head_size
        )
        self._decoder = decoder
        self._pipeline = pipeline
        # Captured steps read their inputs from fixed places.
        sequences = plan.step_sequences
        size = sections(plan.step_tokens, sequences, sequences)["tables"].start
        size += sequences * -(-plan.longest_context(blocks) // block_size)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=ops.device)
        self._hidden = ops.empty(0 if shard.first else plan.step_tokens, shape.hidden_size).zero_()
        self._captured: dict[StepShape, Callable[[], _Result]] = {}
        self._previous = _Result()

    def launch(self, step: Step, on_kv: Callable[[int], None]) -> Pending:
        """Decode steps replay a capture, made on first use. Only others call `on_kv`."""
        shape, shard = step.shape, self._decoder.shard
        self._load(step)
        if self._pipeline and not shard.first:
            self._pipeline.receive(self._hidden[: shape.rows])
        if shape.rows == shape.samples:
            result = self.capture(shape)()
        else:
            result = self.ops.run(partial(self.compute, shape, on_kv))
        self._previous = result
        if self._pipeline and result.stream:
            x, residual = result.stream
            self._pipeline.send(x.clone() if residual is None else x + residual)
        results = self._download(step, result) if shard.tp_rank == 0 else []
        return Pending(Mark(self.ops.device), results)

    def warm_up_transfers(self) -> None:
        """Copy a token of block 0 out and back, which compiles the kernels that links use."""
        layers, _, _, heads, _, size = self.cache.shape
        slots = torch.zeros(1, dtype=torch.int32, device=self.ops.device)
        staged = self.cache.new_empty(layers, 2, 1, heads, size)
        self.ops.gather(self.cache, slots, staged)
        self.ops.scatter(self.cache, slots, staged)

    def capture(self, shape: StepShape) -> Callable[[], _Result]:
        if shape not in self._captured:
            self._captured[shape] = self.ops.capture(partial(self.compute, shape, None))
        return self._captured[shape]

    def compute(self, shape: StepShape, on_kv: Callable[[int], None] | None) -> _Result:
        """All that a capture holds: from the input buffer to sampled tokens."""
        decoder = self._decoder
        batch, sample_rows, sampling = unpack(self._inputs, shape)
        x = decoder.embed(batch) if decoder.shard.first else self._hidden[: shape.rows]
        stream = decoder.run_layers(x, batch, self.cache, on_kv)
        if not decoder.shard.last:
            return _Result(stream)
        if not shape.samples:
            return _Result()
        logits = decoder.logits(stream, sample_rows)
        return _Result(None, logits, self.ops.sample(logits, sampling))

    def _load(self, step: Step) -> None:
        inputs = self._on_host(bytearray(step.inputs))
        self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)
        if step.fed and self._previous.sampled:
            tokens = self._inputs[: step.shape.rows]
            sampled = self._previous.sampled.tokens.index_select(0, (-1 - tokens).clamp_(min=0))
            torch.where(tokens < 0, sampled, tokens, out=tokens)

    def _download(self, step: Step, result: _Result) -> list[Tensor]:
        if result.sampled is None or result.logits is None:
            return []
        tensors = list(result.sampled)
        if step.top_rows:
            rows = self._on_host(np.array(step.top_rows, np.int32))
            rows = rows.to(self.ops.device, non_blocking=True)
            # Always the same count, so that ties fall the same way whatever the neighbours ask.
            count = min(MAX_TOP_LOGPROBS, result.logits.shape[1])
            values, ids = result.logits.index_select(0, rows).topk(count)
            tensors += [ids, values - result.sampled.normalizers.index_select(0, rows)[:, None]]
        return [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]

    def _on_host(self, data: bytearray | np.ndarray) -> Tensor:
        """A copy from pageable memory would wait for the stream."""
        tensor = torch.frombuffer(data, dtype=torch.int32)
        return tensor.pin_memory() if self.ops.device.type == "cuda" else tensor


def unpack(inputs: Tensor, shape: StepShape) -> tuple[Batch, Tensor, Sampling]:
    """Views of a packed step: its batch, the rows to sample from, and how to sample."""
    layout = sections(shape.rows, shape.sequences, shape.samples)
    views = {name: inputs[section] for name, section in layout.items()}
    sample_rows = views.pop("sample_rows")
    filters = {
        name: views.pop(name).view(torch.float32) for name in ("temperature", "top_p", "min_p")
    }
    sampling = Sampling(top_k=views.pop("top_k"), keys=views.pop("keys").view(-1, 2), **filters)
    batch = Batch(**views, decodes=shape.decodes, longest_chunk=shape.longest_chunk)
    return batch, sample_rows, sampling
