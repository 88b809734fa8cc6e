"""Scheduling by the latency targets, on a machine whose steps take a known time."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from kvmesh.config.scheduler import SchedulerConfig
from kvmesh.core.output import Token
from kvmesh.core.request import EngineRequest
from kvmesh.core.sampling_params import SamplingParams
from kvmesh.engine.commands import Step, StepShape
from kvmesh.engine.deadlines import by_deadline
from kvmesh.engine.scheduler import Scheduler
from kvmesh.engine.sequence import Sequence
from kvmesh.engine.step_budget import Pace
from kvmesh.engine.step_clock import StepClock
from kvmesh.engine.step_times import Work
from kvmesh.generation.autoregressive import Autoregressive

CONFIG = SchedulerConfig(9000, 16, 256, 200, fallback_prefill_tokens=32)


class Machine:
    """A scheduler whose steps take 10 ms, 1 ms for each row and 1 µs for each attention pair."""

    def __init__(self, ttft=math.inf, tpot=math.inf, earlier_steps=60, **config):
        self.scheduler = Scheduler(replace(CONFIG, **config), Autoregressive())
        self.targets = {"ttft_target": ttft, "tpot_target": tpot}
        self.now = 0.0
        self.steps = []  # each one's seconds and prompt tokens
        self.first_tokens = {}  # their times, by sequence
        self._keys = itertools.count()
        rng = random.Random(0)
        for _ in range(earlier_steps):
            streams = rng.randrange(9)
            start = rng.randrange(3000)
            work = Work(streams, streams, 99 * streams)
            work = work.with_prompt(start, start + 2 ** rng.randrange(8))
            self.scheduler.step_times.observe(work, self.seconds(work))

    def seconds(self, work):
        return 0.01 + 0.001 * work.rows + 1e-6 * work.pairs

    def add(self, length, max_tokens=1, **fields):
        request = EngineRequest(
            "", [0] * length, SamplingParams(max_tokens), **self.targets | fields
        )
        sequence = Sequence(next(self._keys), request, now=self.now)
        self.scheduler.add(sequence)
        return sequence

    def add_streams(self, count, **fields):
        for _ in range(count):
            self.add(1, 2000, **fields)
        self.step()
        self.steps.clear()

    def step(self):
        self.scheduler.admit()
        chunks = self.scheduler.schedule(self.now)
        work = Work.of(chunks)
        self.now += self.seconds(work)
        self.steps.append((self.seconds(work), work.rows - sum(c.is_decode for c in chunks)))
        self.scheduler.step_times.observe(work, self.seconds(work))
        for chunk in chunks:
            self.scheduler.commit(chunk, (Token(0, 0),) * chunk.samples, chunk.end)
            if chunk.samples:
                self.first_tokens.setdefault(chunk.sequence, self.now)

    def finish(self, *sequences):
        """The time of each one's first token."""
        while not all(sequence.is_finished for sequence in sequences):
            assert len(self.steps) < 1500
            self.step()
        return [self.first_tokens[sequence] for sequence in sequences]


def test_steps_beside_streams_fill_nine_tenths_of_the_target_as_attention_grows():
    machine = Machine(tpot=0.1)
    machine.add_streams(5)
    machine.finish(machine.add(3000))
    *full, _ = machine.steps
    assert all(0.085 < seconds <= 0.0905 for seconds, _ in full)
    assert (full[0][1], full[-1][1]) == pytest.approx((72, 18), abs=2)


def test_the_tightest_stream_decides_and_with_none_a_step_is_full():
    machine = Machine(tpot=0.1)
    machine.finish(machine.add(400))
    assert [tokens for _, tokens in machine.steps] == [200, 200]
    machine.add_streams(1)
    machine.add_streams(1, tpot_target=0.05)
    machine.finish(machine.add(100))
    assert 0.043 < max(machine.steps)[0] <= 0.0455


def test_a_worker_that_has_only_decoded_feels_its_way_to_large_chunks():
    machine = Machine(tpot=0.1, earlier_steps=0)
    machine.add_streams(1)
    machine.finish(machine.add(600))
    assert machine.steps[0][1] == 32 and 0.085 < max(machine.steps)[0] < 0.11


@pytest.mark.parametrize("chunk", [3, 150])
def test_the_flag_sets_the_chunk_whatever_the_target(chunk):
    machine = Machine(tpot=0.05, max_local_prefill_tokens=chunk)
    machine.add_streams(1)
    machine.finish(machine.add(300))
    assert {tokens for _, tokens in machine.steps} == {chunk}


def test_a_step_is_cut_to_a_size_that_needs_no_padding():
    machine = Machine(tpot=0.1, padded_rows=(16, 32, 64, 96, 200))
    machine.add_streams(5)
    machine.finish(machine.add(70 + 59))  # the 70 would fit in time, were they not padded to 96
    assert [tokens for _, tokens in machine.steps] == [59, 59, 11]


@pytest.mark.parametrize(
    ("streams", "ttft", "tpot", "tokens"),
    [(20, 9, 0.031, 1), (1, 9, 0.013, 8), (20, 9, 0.025, 32), (20, 9, 0, 32), (20, 0, 0.035, 32)],
    ids=["crowded", "slow", "too many streams", "no TPOT is that short", "no TTFT is that short"],
)
def test_prompts_move_where_the_streams_leave_no_time(streams, ttft, tpot, tokens):
    machine = Machine(ttft, tpot)
    machine.add_streams(streams)
    machine.finish(machine.add(96))
    assert {tokens for _, tokens in machine.steps[:-1]} == {tokens}


@pytest.mark.parametrize(("tpot", "on_time", "late"), [(0.037, 3, 32), (0.05, 14, 14)])
def test_a_late_prompt_stops_trickling_in_beside_streams(tpot, on_time, late):
    machine = Machine(0.1, tpot)
    machine.add_streams(20)
    machine.finish(machine.add(120))
    assert (machine.steps[0][1], machine.steps[4][1]) == pytest.approx((on_time, late), abs=2)


def test_one_long_prompt_is_late_rather_than_all_that_follow_it():
    def late(ttft):
        machine = Machine(ttft)
        prompts = [machine.add(length) for length in (700, 100, 100, 100)]
        return [time > 1 for time in machine.finish(*prompts)]

    assert late(math.inf) == [True, True, True, True]
    assert late(1) == [True, False, False, False]


def test_prompts_that_can_all_be_on_time_keep_their_order():
    machine = Machine(9)
    times = machine.finish(*(machine.add(length) for length in (600, 400, 200)))
    assert times == sorted(set(times))


@pytest.mark.parametrize(
    ("ttft", "prompts", "tokens"), [(4, 2, 86), (0.5, 2, 50), (2, 1, 200), (0.05, 2, 200)]
)
def test_steps_are_short_while_prompts_queue_unless_the_target_is_lost(ttft, prompts, tokens):
    machine = Machine(ttft)
    machine.finish(*(machine.add(250) for _ in range(prompts)))
    assert machine.steps[0][1] == pytest.approx(tokens, abs=3)


def test_no_tokens_join_a_step_if_they_would_make_a_prompt_in_it_late():
    machine = Machine(0.1)
    assert machine.finish(machine.add(1000), machine.add(50))[1] <= 0.1


def test_priority_comes_before_deadlines():
    machine = Machine(1)
    short, urgent = machine.finish(machine.add(300), machine.add(900, priority=-1))
    assert urgent < short


def test_a_deferred_prompt_goes_first_after_four_targets():
    machine = Machine(0.5)
    long = machine.add(600)
    while not long.num_computed_tokens:
        assert machine.now < 2.3
        machine.add(200)
        machine.step()
    assert machine.now > 2
    assert machine.finish(long)[0] < 3


def test_an_old_reply_with_many_prompts_holds_no_newcomer_up():
    machine = Machine(1)
    for _ in range(100):
        machine.add(200, group="batch")
    while machine.now < 8:
        machine.step()
    began = machine.now
    assert machine.finish(machine.add(200))[0] - began < 1


@pytest.mark.parametrize("seed", range(20))
def test_no_order_leaves_fewer_late(seed):
    rng = random.Random(seed)
    requests = [
        EngineRequest(
            "", [0] * rng.randint(1, 60), None, ttft_target=100, waited=rng.uniform(0, 70)
        )
        for _ in range(6)
    ]
    prompts = [Sequence(key, request) for key, request in enumerate(requests)]

    def late(order):
        ends = itertools.accumulate(len(each.tokens) for each in order)
        return sum(end > each.deadline for end, each in zip(ends, order, strict=True))

    first, deferred = by_deadline(prompts, Pace(1, 0), 0)
    assert late(first) == 0
    assert len(deferred) == min(map(late, itertools.permutations(prompts)))


@pytest.mark.parametrize("streams", [0, 10])
def test_the_forecast_comes_true(streams):
    machine = Machine(60, 0.1)
    if streams:
        machine.add_streams(streams)
    ahead = machine.add(1400)
    machine.scheduler.admit()
    began = machine.now
    forecast = machine.scheduler.forecast(began)
    first, second = machine.finish(ahead, machine.add(900))
    assert forecast.backlog_seconds == pytest.approx(first - began, rel=0.05)
    assert forecast.after(1).backlog_seconds == forecast.backlog_seconds - 1
    assert forecast.prompt_seconds(0, 900) == pytest.approx(second - first, rel=0.1)
    assert forecast.gap_seconds == pytest.approx(0.02 if streams else 0, rel=0.05)
    assert forecast.least_gap_seconds == pytest.approx(0.011, rel=0.05)


def test_a_newcomer_is_not_forecast_to_wait_for_a_deferred_prompt():
    machine = Machine(1)
    machine.add(1000)
    machine.scheduler.admit()
    forecast = machine.scheduler.forecast(0)
    assert (forecast.backlog_seconds, forecast.deferred_seconds) == pytest.approx((0, 1.55), 0.05)
    assert machine.scheduler.forecast(4).backlog_seconds == forecast.deferred_seconds


def test_a_steps_time_leaves_out_its_waits_for_other_steps():
    def step(**fields):
        return Step(0, StepShape(1, 1, 1, 1, 0), b"", **fields)

    clock = StepClock(stages=2)  # of two ranks each
    assert clock.seconds(step(), 100, [109, 110, 120, 119]) == 20
    assert clock.seconds(step(), 101, [111, 111, 121, 121]) == 2  # right behind the first
    needs_first = step(has_placeholders=True, steps_back=2)
    assert clock.seconds(needs_first, 102, [123, 123, 126, 126]) == 6
    assert clock.seconds(step(), 200, [201, 201, 203, 203]) == 3
