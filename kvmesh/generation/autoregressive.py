"""Autoregressive generation: each step that reaches a sequence's end samples one more token."""

import itertools
from collections import deque
from collections.abc import Iterable

import numpy as np

from kvmesh.config.engine import EngineConfig
from kvmesh.config.generation import GenerationRules
from kvmesh.core.request import EngineRequest
from kvmesh.core.sampling_params import SamplingParams
from kvmesh.engine.commands import Samples, Step
from kvmesh.engine.logits_state import GrammarState
from kvmesh.engine.method import ChunkResult, GenerationMethod, StepContents
from kvmesh.engine.prompt_logprobs import PromptLogprobs
from kvmesh.engine.samples import read_tokens
from kvmesh.engine.sequence import Chunk, Sequence
from kvmesh.generation.padding import pad_mixed_step, padded_size, warm_up_lengths
from kvmesh.telemetry.metrics import WorkerMetrics

_WITH_PROCESSORS = SamplingParams(1, top_logprobs=1, repetition_penalty=2, logit_bias=((0, 1),))
_WARM_UP_LOGPROBS = 8  # of a prompt


class Autoregressive(GenerationMethod):
    """The method in which computed tokens catch up with known ones, and all KV is final at once.

    `graph_sizes` are the batch sizes that have graphs. A step of decodes is padded up to one. Any
    other step is padded to one of `mixed_graph_sizes`.
    """

    rules = GenerationRules()
    min_chunk_tokens = 1

    def __init__(
        self,
        graph_sizes: Iterable[int] = (),
        mixed_graph_sizes: Iterable[int] = (),
        stages: int = 1,
    ) -> None:
        self._graph_sizes = list(graph_sizes)
        self._mixed_graph_sizes = list(mixed_graph_sizes)
        # For each step that may be in flight, newest first: the sequences' places in its samples.
        self._recent_samples: deque[dict[Sequence, int]] = deque(maxlen=stages)

    def begin(self, sequence: Sequence) -> None:
        """A sequence's tokens are all the state that there is."""

    def tokens_to_admit(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def is_streaming(self, sequence: Sequence) -> bool:
        return sequence.prompt_length < len(sequence.tokens) <= sequence.num_computed_tokens + 1

    def next_chunk(self, sequence: Sequence) -> Chunk | None:
        start = sequence.num_computed_tokens
        end = len(sequence.tokens) + sequence.samples_in_flight
        if end <= start:
            return None
        if sequence.sampling is None:
            return Chunk(sequence, start, end, False, end - start == 1)
        if end >= sequence.max_length:  # its last token is in flight
            return None
        return Chunk(sequence, start, end, True, end - start == 1)

    def shorten(self, chunk: Chunk, num_tokens: int) -> Chunk:
        return Chunk(chunk.sequence, chunk.start, chunk.start + num_tokens, samples=False)

    def describe_step(
        self, chunks: list[Chunk], ends: np.ndarray, num_rows: np.ndarray
    ) -> StepContents:
        tokens, steps_back = self._input_tokens(chunks)
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        self._recent_samples.appendleft(dict(zip(sampled, itertools.count())))
        if len(tokens) == len(sampled):
            return self._decode_step(tokens, steps_back, ends)
        samples = np.array([chunk.samples for chunk in chunks])
        decodes = int(np.cumprod(num_rows == 1).sum())
        contents = StepContents(
            tokens=tokens,
            steps_back=steps_back,
            sample_rows=num_rows.cumsum()[samples, None] - 1,
            noise_positions=ends[samples, None],
            decodes=decodes,
            longest_chunk=len(tokens) - decodes,  # a bound, which makes fewer shapes
            use_graph=True,
        )
        if not self._mixed_graph_sizes:
            return contents
        return pad_mixed_step(contents, len(chunks), self._graph_sizes, self._mixed_graph_sizes)

    def read_results(
        self, step: Step, chunks: list[Chunk], samples: Samples | None, metrics: WorkerMetrics
    ) -> list[ChunkResult]:
        tokens = iter(read_tokens(samples, step.top_rows) if samples else ())
        results = []
        for chunk in chunks:
            prompt_tokens = 0
            if chunk.start < chunk.sequence.prompt_length:
                prompt_tokens = min(chunk.end, chunk.sequence.prompt_length) - chunk.start
            new_tokens = (next(tokens),) if chunk.samples else ()
            results.append(ChunkResult(new_tokens, chunk.end, prompt_tokens))
        return results

    def warm_up_batches(self, config: EngineConfig, blocks: int) -> list[list[Chunk]]:
        """A decode beside a prefill, both with every option, and then a step for each graph."""
        prompt_length = min(config.max_num_batched_tokens - 1, config.longest_context(blocks))
        if config.settings.device == "cpu":
            prompt_length = min(prompt_length, 2)
        lengths = [1, prompt_length][-config.max_step_seqs :] if prompt_length else [1]
        mixed = [_warm_up_chunk(length, config) for length in lengths]
        for chunk in mixed:
            count = min(chunk.end - 1, _WARM_UP_LOGPROBS)
            chunk.sequence.prompt_logprobs = PromptLogprobs(count, top_logprobs=1)
        # One row that sampled would be a decode, and have a decode's graph.
        prompts = [
            [_warm_up_chunk(length, config, samples=length > 1) for length in lengths]
            for lengths in warm_up_lengths(config, blocks)
        ]
        decodes = [[_warm_up_chunk(1, config)] * size for size in config.graph_sizes]
        return [mixed, *prompts, *reversed(decodes)]

    def _input_tokens(self, chunks: list[Chunk]) -> tuple[list[int], int]:
        """A step's tokens, and how far back the step is that its placeholders refer to.

        A placeholder stands for a token that is yet to be reported. All come from one step.
        """
        tokens: list[int] = []
        steps_back = 1
        source: dict[Sequence, int] = {}
        for chunk in chunks:
            if chunk.start < len(chunk.sequence.tokens):
                tokens += chunk.sequence.tokens[chunk.start : chunk.end]
                continue
            if not source:
                while chunk.sequence not in self._recent_samples[steps_back - 1]:
                    steps_back += 1
                source = self._recent_samples[steps_back - 1]
            tokens.append(-1 - source[chunk.sequence])
        return tokens, steps_back

    def _decode_step(self, tokens: list[int], steps_back: int, ends: np.ndarray) -> StepContents:
        """A step in which every sequence has one row and samples from it."""
        size = padded_size(len(tokens), self._graph_sizes)
        padding = [1] * (size - len(tokens))
        noise_positions = np.concatenate([ends, padding]) if padding else ends
        return StepContents(
            tokens=tokens,
            steps_back=steps_back,
            sample_rows=np.arange(size)[:, None],
            noise_positions=noise_positions[:, None],
            decodes=size,
            longest_chunk=0,
            use_graph=True,
            padding=padding,
        )


def _warm_up_chunk(length: int, config: EngineConfig, samples: bool = True) -> Chunk:
    """A prompt that uses every logits processor."""
    sequence = Sequence(0, EngineRequest("", [0] * length, _WITH_PROCESSORS))
    sequence.grammar = GrammarState(b"\xff" * 4 * (config.model.vocab_size // 32 + 1))
    return Chunk(sequence, 0, length, samples)
