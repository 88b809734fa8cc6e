"""The scheduler's choice of prefills, by the latency targets, and its forecast for routers."""

import math
from collections.abc import Collection, Iterable
from functools import partial

from kvmesh.config.scheduler import SchedulerConfig
from kvmesh.core.forecast import Forecast
from kvmesh.engine.deadlines import PROMOTION, by_deadline, remaining_seconds
from kvmesh.engine.fairness import PrefillQueue
from kvmesh.engine.method import GenerationMethod
from kvmesh.engine.priority import PriorityOrder
from kvmesh.engine.sequence import Chunk, Sequence, SequenceStatus
from kvmesh.engine.step_budget import StepBudget, fit_tokens
from kvmesh.engine.step_times import StepTimes, Work

_TPOT_SHARE = 0.9  # of the target that a step is filled to, since predictions are a little off
# Of the target, that a step may hold a stage while prompts queue. Each of them waits for a step to
# end twice, and their order can change only between steps.
_TTFT_STEP_SHARE = 0.025
_LEAST_ROWS = 9  # that prompts fill a step to, however long it takes: fewer cost almost as much
_OVERDUE = PROMOTION + 1  # TTFT targets, after which the streams' target holds no prompt back
_MIN_PIPELINE_CHUNK = 64  # tokens that are worth reading a stage's weights for


class PrefillChooser:
    """Decides which prompts' tokens join a step's decodes, and how many."""

    def __init__(
        self,
        config: SchedulerConfig,
        method: GenerationMethod,
        times: StepTimes,
        priorities: PriorityOrder,
    ) -> None:
        self._config = config
        self._method = method
        self._times = times
        self._priorities = priorities
        self._queue = PrefillQueue(config.max_num_batched_tokens)
        # When the first stage should end the latest step that holds prompts, and its time there.
        self._busy_until = -math.inf
        self._stage_seconds = 0.0

    def choose(
        self,
        prefills: dict[Sequence, Chunk],
        decodes: list[Chunk],
        running: Iterable[Sequence],
        max_seqs: int,
        now: float,
    ) -> list[Chunk]:
        """At most `max_seqs` chunks of `prefills`, to go in one step with `decodes`."""
        others = [sequence for sequence in running if sequence not in prefills]
        work = Work.of(decodes)
        budget = self._budget(prefills, others, work, now)
        start = self._next_start(now)
        order = self._queue.order(prefills, now, partial(_deadline_order, budget, start))
        wanted = map(prefills.__getitem__, self._priorities.sort_prefills(order))
        room = min(budget.most_tokens, self._config.max_num_batched_tokens - work.rows)
        chunks = budget.trim(fit_tokens(wanted, self._method, room, max_seqs), self._method, start)
        for chunk in chunks:
            work = work.with_prompt(chunk.start, chunk.end)
        if chunks:
            self._stage_seconds = self._times.seconds(work) / self._config.stages
            self._busy_until = start + self._stage_seconds
        return chunks

    def forecast(
        self, running: Iterable[Sequence], waiting: Iterable[Sequence], now: float
    ) -> Forecast:
        """What a prompt that came now would find."""
        prompts = []
        streams = []  # with those that are about to be
        for sequence in running:
            if sequence.status is SequenceStatus.RUNNING and self._has_prompt_left(sequence):
                prompts.append(sequence)
            elif sequence.sampling and not sequence.is_finished:
                streams.append(sequence)
        rows = self._method.min_chunk_tokens  # of one stream
        share = math.ceil(len(streams) / self._config.stages)  # in one micro-batch
        context = sum([len(each.tokens) for each in streams]) * share // max(len(streams), 1)
        decodes = Work(share * rows, share * rows, context)
        pace = self._budget(prompts, streams, decodes, now).pace()
        start = self._next_start(now)
        first, deferred = by_deadline(prompts, pace, start)
        first += [each for each in waiting if not (each.has_transfer and each.sampling)]
        return Forecast(
            backlog_seconds=start - now + sum(remaining_seconds(each, pace) for each in first),
            deferred_seconds=sum(remaining_seconds(each, pace) for each in deferred),
            token_seconds=pace.token_seconds if self._times.knows_prompts else 0,
            pair_seconds=pace.pair_seconds if self._times.knows_prompts else 0,
            gap_seconds=self._times.seconds(decodes) if streams else 0,
            least_gap_seconds=self._times.seconds(Work(rows, rows)),
        )

    def _has_prompt_left(self, sequence: Sequence) -> bool:
        left = len(sequence.tokens) - sequence.num_computed_tokens
        return left > 1 and not self._method.is_streaming(sequence)

    def _next_start(self, now: float) -> float:
        """When a step that is sent now should start. An error in one step's time does not last."""
        return min(max(now, self._busy_until), now + self._stage_seconds)

    def _budget(
        self, prompts: Collection[Sequence], others: list[Sequence], decodes: Work, now: float
    ) -> StepBudget:
        config = self._config
        min_chunk = self._method.min_chunk_tokens
        # Once a target is lost, small chunks would only cost throughput.
        is_overdue = any(sequence.has_waited(_OVERDUE, now) for sequence in prompts)
        most = self._most_tokens(prompts, decodes, is_overdue)
        least = _LEAST_ROWS - decodes.rows
        seconds = math.inf
        if config.max_local_prefill_tokens is None:
            target = min([sequence.tpot_target for sequence in others], default=math.inf)
            seconds = _TPOT_SHARE * target
            if target < math.inf:  # small steps are nearly free, and say little about large ones
                most = min(most, max(config.fallback_prefill_tokens, 2 * self._times.most_rows))
            if is_overdue or self._leaves_no_room(decodes, target, prompts, now):
                least = config.fallback_prefill_tokens
        elif any(map(self._method.is_streaming, others)):
            most = min(most, config.max_local_prefill_tokens)
        least = max(least, min_chunk)
        return StepBudget(self._times, config, decodes, least, max(most, min_chunk), seconds)

    def _leaves_no_room(
        self, decodes: Work, target: float, prompts: Collection[Sequence], now: float
    ) -> bool:
        """Whether the streams miss their target alone, or could keep it only by stalling prompts.

        Prompts that are late already would then trickle in, and pay for a mixed step every time.
        """
        if any(sequence.has_waited(1, now) for sequence in prompts):
            return self._times.seconds(decodes.with_prompt(0, _LEAST_ROWS)) > _TPOT_SHARE * target
        return self._times.seconds(decodes) > target

    def _most_tokens(self, prompts: Collection[Sequence], decodes: Work, is_overdue: bool) -> int:
        """The most prompt tokens in a step, for the prompts' own sake."""
        stages = self._config.stages
        full = self._config.max_num_batched_tokens
        efficient = max(full // 4, min(full, self._config.fallback_prefill_tokens))
        most = full
        if stages > 1:  # stages wait for each other unless steps are alike, so go small
            pending = sum([len(each.tokens) - each.num_computed_tokens for each in prompts])
            most = min(most, max(full // 8, _MIN_PIPELINE_CHUNK, pending // (4 * stages)))
        if len(prompts) > 1 and not is_overdue and most > efficient:
            target = next(iter(prompts)).ttft_target
            if self._times.seconds(decodes.with_prompt(0, efficient)) < target:  # it is in reach
                seconds = stages * _TTFT_STEP_SHARE * target
                most = max(efficient, self._times.prompt_tokens_within(seconds, decodes, 0, most))
        return most


def _deadline_order(budget: StepBudget, start: float, prompts: list[Sequence]) -> list[Sequence]:
    if len(prompts) == 1:
        return prompts
    first, deferred = by_deadline(prompts, budget.pace(), start)
    return first + deferred
