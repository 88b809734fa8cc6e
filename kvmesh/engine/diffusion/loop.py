"""Rank 0's loop for a diffusion model: what a pass adds to a request."""

import math

import numpy as np

from kvmesh.engine.budget import Plan
from kvmesh.engine.diffusion.drafts import Outcome, read_outcomes, remember
from kvmesh.engine.diffusion.packing import DiffusionPacker
from kvmesh.engine.loop import NOT_FINITE, Computed, Engine, Ranks, StepInFlight
from kvmesh.engine.samples import trimmed
from kvmesh.errors import RequestError
from kvmesh.metrics import WorkerMetrics
from kvmesh.request import Output, Request
from kvmesh.scheduler.canvas import Canvas
from kvmesh.scheduler.diffusion import DiffusionScheduler, canvas_of
from kvmesh.scheduler.scheduler import Limits
from kvmesh.shapes import Diffusion


class DiffusionEngine(Engine):
    def __init__(
        self, plan: Plan, diffusion: Diffusion, limits: Limits, ranks: Ranks, metrics: WorkerMetrics
    ) -> None:
        scheduler = DiffusionScheduler(limits, diffusion.block, plan.step_sequences)
        super().__init__(scheduler, DiffusionPacker(plan, diffusion), ranks, metrics)
        self._diffusion = diffusion

    def _sequence(self, key: int, request: Request, fill: bool) -> Canvas:
        request.check_kind(self._diffusion)
        return Canvas(key, request, fill, self._diffusion)

    def _commit(self, flight: StepInFlight) -> None:
        outcomes = read_outcomes(flight.step, flight.chunks, flight.samples)
        prompt_tokens = generated = passes = 0
        for chunk in flight.chunks:
            canvas = canvas_of(chunk.sequence)
            end = min(chunk.end, canvas.prompt_length)
            prompt_tokens += max(0, end - max(chunk.start, canvas.counted))
            canvas.counted = max(canvas.counted, end)
            if canvas.sampling is None and chunk.end == canvas.fill_end:
                self._events.append(Computed(canvas.key))
            self._scheduler.commit(chunk, None)
            outcome = next(outcomes) if chunk.samples else None
            if outcome and not canvas.done:
                generated, passes = generated + self._on_pass(canvas, outcome), passes + 1
        self._metrics.diffusion_passes.inc(passes)
        self._count(flight, prompt_tokens, generated)

    def _on_pass(self, canvas: Canvas, outcome: Outcome) -> int:
        """Returns how many tokens were sent."""
        if any(math.isnan(outcome.tokens[place].logprob) for place in canvas.masked.nonzero()[0]):
            self._fail(canvas, RequestError(NOT_FINITE))
            return 0
        remember(canvas, outcome)
        places = np.flatnonzero(outcome.settled).tolist()
        block, reason = canvas.settle({p: trimmed(outcome.tokens[p], canvas) for p in places})
        if block:
            cached = canvas.cached_tokens or 0
            self._events.append(Output(canvas.key, tuple(block), reason, "", cached))
        if reason:
            self._cancel(canvas.key)
        return len(block)
