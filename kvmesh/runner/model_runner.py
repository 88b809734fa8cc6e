"""The model runner, which runs steps on one rank.

On a GPU, nothing here waits for the device until `PendingStep.wait`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvmesh.config.engine import EngineConfig
from kvmesh.distributed.pipeline import Pipeline
from kvmesh.distributed.sequence_parallel import SequenceParallelGroup
from kvmesh.engine.arrays import Arrays
from kvmesh.engine.commands import GraphKey, Step, StepShape
from kvmesh.kernels.ops import Batch, Sampled, Sampling
from kvmesh.kvcache.tensors import KVCache
from kvmesh.models.layers.attention import OnKV
from kvmesh.models.transformer import HiddenStates, Transformer
from kvmesh.runner.device_method import DeviceMethod, EndedStep
from kvmesh.runner.input_buffer import InputBuffer, sampling_of
from kvmesh.runner.kept_states import KeptStates
from kvmesh.runner.kv_events import KVEvents
from kvmesh.runner.logits_processors import process_logits
from kvmesh.runner.pending_step import PendingStep
from kvmesh.runner.placeholders import Placeholders
from kvmesh.runner.top_logprobs import top_logprobs

_MAX_GRAPHS = 512  # a CPU records each shape that it meets, and forgets the oldest


@dataclass(frozen=True)
class ForwardOutput:
    """What a forward pass leaves on the device."""

    for_next_stage: HiddenStates | None = None  # of any stage but the last
    logits: Tensor | None = None
    sampled: Sampled | None = None
    hidden_states: Tensor | None = None  # every row as the head reads it, for prompt logprobs


class ModelRunner:
    """One rank's part of the model, with its KV cache and its graphs."""

    def __init__(
        self,
        config: EngineConfig,
        model: Transformer,
        method: DeviceMethod,
        blocks: int,
        pipeline: Pipeline | None = None,
        sp_group: SequenceParallelGroup | None = None,
    ) -> None:
        self.ops = model.ops
        self.cache = KVCache(config.kv_cache.held_by(model.shard), blocks, self.ops)
        self._model = model
        self._method = method
        self._pipeline = pipeline
        self._sp_group = sp_group
        self._sp = config.settings.sp
        self._enforce_eager = config.settings.enforce_eager
        self._async_scheduling = config.async_scheduling
        # Padded steps replay one graph for their layers and another for their samples, so that
        # each number of rows need not have a graph for each number of samples.
        self._is_padded = bool(config.graph_sizes)
        self._drafts = config.drafter is not None and model.shard.last
        shard = model.shard
        runtime = self.ops.runtime
        hidden_size = config.model.hidden_size

        # Graphs read and write these fixed buffers.
        self._inputs = InputBuffer(config, blocks, self.ops.device)
        self._kept = KeptStates(config, shard, self.ops)
        received_rows = 0 if shard.first else config.max_num_batched_tokens
        received_width = hidden_size + self._kept.received_width
        self._received = self.ops.empty(received_rows, received_width).zero_()
        hidden_rows = config.max_num_batched_tokens if self._is_padded else 0
        self._hidden = self.ops.empty(hidden_rows, hidden_size).zero_()
        if pipeline and not shard.first and runtime.is_async:
            pipeline.receive_early(self._received)

        self._graphs: dict[GraphKey, Callable[[], Any]] = {}
        self._max_graphs = max(_MAX_GRAPHS, config.max_step_seqs)
        self._may_capture = True
        self._placeholders = Placeholders(config, self.ops, pipeline)
        self._kv_events = KVEvents(runtime, shard.layers) if config.links else None
        self._begun: tuple[Step, ForwardOutput, dict[str, Tensor], OnKV] | None = None
        # A multiple of four, which keeps each slice aligned.
        self._logprob_slice_rows = max(8, config.max_step_seqs // 8 * 4)

    def launch(self, step: Step, on_kv: Callable[[int], None]) -> PendingStep:
        """Start a step that awaits no masks."""
        self.begin(step, on_kv)
        return self.finish()

    def begin(self, step: Step, on_kv: Callable[[int], None]) -> None:
        """Start a step's forward pass. If it exports KV, `on_kv` hears of each layer's."""
        shape = step.shape
        shard = self._model.shard
        self._inputs.load(shape, self._on_host(bytearray(step.inputs)))
        if step.has_placeholders:
            self._placeholders.load(step.steps_back)
        method_inputs = self._upload(step.method_inputs) if step.method_inputs else {}
        if shard.first:
            self._method.load(method_inputs, shape.rows, self._inputs.sample_rows(shape))
        elif self._pipeline:
            received = self._received[: shape.rows // self._sp]
            self._pipeline.receive(received)
            self._kept.take_received(received)

        output = self._run(step, on_kv)
        if self._pipeline and output.for_next_stage:
            x, residual = output.for_next_stage
            x = x.clone() if residual is None else x + residual
            self._pipeline.send(self._kept.for_next_stage(x))
        self._begun = step, output, method_inputs, on_kv

    def finish(self, masks: Arrays | None = None) -> PendingStep:
        """Start the rest of the step that was begun, with any masks that it awaits."""
        assert self._begun, "call `begin` first"
        step, output, method_inputs, on_kv = self._begun
        self._begun = None
        sampled = []
        outputs = {}
        prompt_logprobs = []
        if output.logits is not None and output.sampled:
            if step.logits_processors:
                inputs = self._upload(step.logits_processors)
                inputs |= self._upload(masks) if masks else {}
                self._resample(step.shape, inputs, output.logits, output.sampled)
            outputs = self._method.after_sampling(method_inputs, output.logits, output.sampled)
            if self._model.shard.tp_rank == 0:
                sampled = self._download_samples(step, output.logits, output.sampled)
        tokens = self._shared_tokens(step, output)
        self._placeholders.keep(step.shape.samples, tokens)
        if step.prompt_logprobs and output.hidden_states is not None:
            prompt_logprobs = self._prompt_logprobs(step.prompt_logprobs, output.hidden_states)
        if self._drafts and step.method_inputs:  # last, as it overwrites what the step returned
            outputs |= self._method.after_step(method_inputs, self._ended(step, tokens, on_kv))
        method_outputs = {}
        if self._model.shard.tp_rank == 0:
            method_outputs = dict(zip(outputs, download(list(outputs.values())), strict=True))
        return PendingStep(self.ops.runtime.record(), sampled, prompt_logprobs, method_outputs)

    def graph(self, key: GraphKey, work: Callable[[], None] | None = None) -> Callable[[], Any]:
        """What replays `work`, or the key's part of a forward pass. It is captured on first use."""
        if self._may_capture and key not in self._graphs:
            if len(self._graphs) > self._max_graphs:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = self.ops.capture(work or partial(self._captured_part, key))
        if not self._may_capture:  # checked last, since `destroy_graphs` may have run meanwhile
            self._graphs.clear()
            raise RuntimeError("the runner's graphs were destroyed")
        return self._graphs[key]

    def destroy_graphs(self) -> None:
        """Drop every graph, and capture no more. Any thread may call this."""
        self._may_capture = False
        self._graphs.clear()

    def forward(
        self, shape: StepShape, on_kv: Callable[[int], None] | None, keep_hidden: bool = False
    ) -> ForwardOutput:
        """A whole forward pass: from the input buffer to sampled tokens."""
        model = self._model
        batch, sample_rows, sampling = self._inputs.unpack(shape)
        hidden = self._run_layers(batch, on_kv)
        if not model.shard.last:
            return ForwardOutput(for_next_stage=hidden)
        if not shape.samples:
            return ForwardOutput(hidden_states=model.finish(hidden) if keep_hidden else None)

        x = model.finish(hidden)
        if not self._sp_group:
            return self._sample(x, sample_rows, sampling)
        gathered = self._sp_group.gather_rows(x, sample_rows)
        return ForwardOutput() if self._sp_group.rank else self._sample(gathered, None, sampling)

    def _run(self, step: Step, on_kv: Callable[[int], None]) -> ForwardOutput:
        shape = step.shape
        if step.graph and self._is_padded:
            return self._replay_padded(step, on_kv)
        if step.has_placeholders:
            self._placeholders.fill(self._inputs.tokens(shape))
        if step.graph and self._can_replay(step):
            return self.graph(step.graph)()
        return self.ops.run(partial(self.forward, shape, on_kv, bool(step.prompt_logprobs)))

    def _can_replay(self, step: Step) -> bool:
        """An unpadded graph announces no KV, and keeps no rows for prompt logprobs."""
        if self._enforce_eager or self._sp > 1:
            return False
        return self._is_padded or not (step.exports or step.prompt_logprobs)

    def _ended(self, step: Step, sampled: Tensor | None, on_kv: OnKV) -> EndedStep:
        def run(key: GraphKey, work: Callable[[], None]) -> None:
            if step.graph and self._can_replay(step):
                self.graph(key, work)()
            else:
                self.ops.run(work)

        assert step.method_inputs
        tokens = self._inputs.tokens(step.shape)
        kept_states = self._kept.buffer
        return EndedStep(step.method_inputs, tokens, sampled, kept_states, self.cache, run, on_kv)

    def _replay_padded(self, step: Step, on_kv: Callable[[int], None]) -> ForwardOutput:
        shape = step.shape
        output = self.graph(GraphKey(replace(shape, samples=0), "layers"))()
        if shape.samples and self._model.shard.last:
            output = self.graph(GraphKey(StepShape(0, 0, shape.samples, 0, 0), "head"))()
        if step.exports:
            assert self._kv_events, "a worker with no links exports nothing"
            self._kv_events.announce(on_kv)
        return output

    def _captured_part(self, key: GraphKey) -> ForwardOutput:
        """All that a graph holds."""
        shape = key.shape
        if key.part == "whole":
            return self.forward(shape, None)
        batch, sample_rows, sampling = self._inputs.unpack(shape)
        if key.part == "head":
            return self._sample(self._hidden, sample_rows, sampling)

        self._placeholders.fill(batch.tokens)
        on_kv = self._kv_events.record if self._kv_events and shape.longest_chunk else None
        hidden = self._run_layers(batch, on_kv)
        # If each graph kept its own result, together they would take many times the memory.
        kept = self._hidden[: shape.rows]
        if self._model.shard.last:
            return ForwardOutput(hidden_states=kept.copy_(self._model.finish(hidden)))
        x, residual = hidden
        if residual is None:
            return ForwardOutput(for_next_stage=(kept.copy_(x), None))
        return ForwardOutput(for_next_stage=(torch.add(x, residual, out=kept), None))

    def _run_layers(self, batch: Batch, on_kv: Callable[[int], None] | None) -> HiddenStates:
        model = self._model
        sp_group = self._sp_group
        own_rows = slice(len(batch.tokens))
        if sp_group:
            on_kv = partial(self._share_kv, sp_group, batch.slot_mapping, on_kv)
            own_rows = sp_group.own_rows(len(batch.tokens))
            batch = sp_group.own_batch(batch)
        if model.shard.first:
            x = self._method.after_embedding(model.embed(batch), own_rows)
        else:
            x = self._received[: len(batch.tokens), : model.config.hidden_size]
        return model.run_layers(x, batch, self.cache, on_kv, self._kept.on_input)

    def _sample(self, x: Tensor, rows: Tensor | None, sampling: Sampling) -> ForwardOutput:
        logits = self._model.logits(x, rows)
        if logits is None:
            return ForwardOutput(hidden_states=x)
        return ForwardOutput(None, logits, self.ops.sample(logits, sampling), x)

    def _share_kv(
        self,
        sp_group: SequenceParallelGroup,
        slot_mapping: Tensor,
        on_kv: Callable[[int], None] | None,
        layer: int,
    ) -> None:
        sp_group.share_kv(self.cache, layer, slot_mapping)
        if on_kv:
            on_kv(layer)

    def _shared_tokens(self, step: Step, output: ForwardOutput) -> Tensor | None:
        """The last stage's tokens. Under async scheduling, each of its TP ranks needs them."""
        tokens = output.sampled.tokens if output.sampled else None
        if tokens is not None and self._drafts:
            tokens = tokens.clone()  # they must outlast the drafter's passes
        if self._async_scheduling and self._model.shard.last and step.shape.samples:
            if tokens is None:
                tokens = torch.empty(step.shape.samples, dtype=torch.int32, device=self.ops.device)
            self._model.group.share_samples(tokens)
        return tokens

    def _resample(
        self, shape: StepShape, inputs: dict[str, Tensor], logits: Tensor, sampled: Sampled
    ) -> None:
        """Choose again for the rows that have logits processors. Logprobs stay the raw logits'."""
        batch, sample_rows, _ = self._inputs.unpack(shape)
        processed = process_logits(logits, batch.tokens.index_select(0, sample_rows), inputs)
        tokens, _, normalizers = self.ops.sample(processed, sampling_of(inputs))
        rows = inputs["rows"]
        logprobs = logits[rows, tokens] - sampled.normalizers[rows]
        sampled.tokens[rows] = tokens
        sampled.logprobs[rows] = logprobs.masked_fill_(~normalizers.isfinite(), torch.nan)

    def _prompt_logprobs(self, arrays: Arrays, hidden_states: Tensor) -> list[list[Tensor]]:
        """A slice at a time, so that a long chunk needs no more logits than a full batch."""
        inputs = self._upload(arrays)
        size = self._logprob_slice_rows
        wants_top = len(inputs["top_rows"]) > 0
        slices = zip(inputs["rows"].split(size), inputs["tokens"].split(size), strict=True)
        results = [self._logprob_slice(hidden_states, *each, wants_top) for each in slices]
        return results if self._model.shard.tp_rank == 0 else []

    def _logprob_slice(
        self, hidden_states: Tensor, rows: Tensor, tokens: Tensor, wants_top: bool
    ) -> list[Tensor]:
        padded = rows
        if self._is_padded:  # to the one shape for which the warm-up has loaded a kernel
            padded = torch.cat([rows, rows.new_zeros(self._logprob_slice_rows - len(rows))])
        logits = self._model.logits(hidden_states, padded)  # every TP rank has a part in these
        if logits is None or self._model.shard.tp_rank:
            return []
        logits = logits[: len(rows)]
        # The sampler's own sum, so that a token gets the bits that it was generated with.
        zeros = rows.new_zeros(len(rows))
        greedy = dict.fromkeys(("temperature", "top_k", "top_p", "min_p"), zeros)
        sampled = self.ops.sample(logits, sampling_of({**greedy, "keys": zeros.repeat(2)}))
        chosen = logits.gather(1, tokens.long()[:, None])
        logprobs = chosen[:, 0] - sampled.normalizers
        ranks = (logits >= chosen).sum(1, dtype=torch.int32)
        top = top_logprobs(logits, sampled.normalizers) if wants_top else []
        return download([ranks, tokens, logprobs, sampled.normalizers, *top])

    def _download_samples(self, step: Step, logits: Tensor, sampled: Sampled) -> list[Tensor]:
        tensors = list(sampled)
        if step.top_rows:
            rows = self._on_host(np.array(step.top_rows, np.int32))
            rows = rows.to(self.ops.device, non_blocking=True)
            normalizers = sampled.normalizers.index_select(0, rows)
            tensors += top_logprobs(logits.index_select(0, rows), normalizers)
        return download(tensors)

    def _upload(self, arrays: Arrays) -> dict[str, Tensor]:
        words = self._on_host(bytearray(arrays.data)).to(self.ops.device, non_blocking=True)
        return {name: words[start:end] for name, (start, end) in arrays.spans.items()}

    def _on_host(self, data: bytearray | np.ndarray) -> Tensor:
        """Pinned for a GPU, since a copy from pageable memory would wait for the stream."""
        return self.ops.runtime.pin(torch.frombuffer(data, dtype=torch.int32))


def download(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
