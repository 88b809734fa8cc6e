"""Placement: which workers serve a request, as pure functions of what the router has heard.

`place` gives the prompt to the worker of either pool that should have its first token soonest. If
that is a prefill worker, `reserve` chooses the worker that generates once the prompt has its turn.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from kvmesh.core.forecast import Forecast
from kvmesh.router.scheduling.candidate import Candidate, Demand, Placement

# A worker that would miss the target, or has no room, is chosen only if every other is as bad.
_MISS_SECONDS = 1e6
# A prompt on a decode worker slows its streams, and those that may yet come, so it counts double.
_IN_PLACE_WEIGHT = 2
# A queue that nears the TTFT target makes later prompts miss it, so it then counts this much more.
_LONG_QUEUE_WEIGHT = 6
_DEFERRED_WEIGHT = 0.5  # of prompts that a new one would pass, but which must run some time
_HAND_OFF_SECONDS = 0.005  # for its calls
# What a decode worker's other requests count for against a cache hit, in prompt tokens.
_PER_LIVE_REQUEST = 16
_PER_RECENT_REQUEST = 8
# The same for an adapter that it would have to load, and for one that would wait for a slot.
_ADAPTER_TOKENS = 320
_ADAPTER_WAIT_TOKENS = 2**20
_ADAPTER_SECONDS = 0.1  # that a prompt waits for its adapter to be read
_SHORTLIST = 32  # workers of a pool whose times are worked out in full
_LEFT_OUT_SHARE = 0.75  # of its pool's mean of recent placements, below which a worker is left out
_UNMEASURED = Forecast(token_seconds=0.001)


class _Option(NamedTuple):
    """A worker that could compute the prompt."""

    worker: Candidate
    cost: float  # the predicted TTFT, with its penalties
    wait_seconds: float
    prompt_seconds: float


def place(
    workers: Sequence[Candidate], demand: Demand, remote_prefill_min_tokens: int | None = None
) -> Placement | None:
    """Choose who computes the prompt. None if every decode worker's queue is full.

    If the prompt must queue at a prefill worker, the placement names no decode worker yet.
    """
    decodes = able_decode_workers(workers, demand)
    if not decodes:
        return None
    # A worker is measured only by being used, so until then it is taken for the fastest.
    fastest = _fastest(workers)
    decodes = _with_second_chances(_shortlist(decodes, demand, fastest), demand)
    local, has_room = _best_in_place(decodes, demand, fastest)
    decode = local.worker
    in_place = Placement(decode.address, "", local.wait_seconds, local.prompt_seconds, not has_room)
    if not _may_hand_off(decode, demand, remote_prefill_min_tokens):
        return in_place

    senders = _able_prefill_workers(workers, demand, decode)
    must_hand_off = remote_prefill_min_tokens == 0
    if remote_prefill_min_tokens and (idle := [w for w in senders if w.busy_until <= demand.now]):
        senders = idle
        must_hand_off = True
    senders = _with_second_chances(_shortlist(senders, demand, fastest), demand)
    remote = _best_prefill(senders, demand, decode, fastest)
    if remote is None or (remote.cost > local.cost and not must_hand_off):
        return in_place
    queued = Placement("", remote.worker.address, remote.wait_seconds, remote.prompt_seconds)
    # If it may not be kept, a prompt that ran now could only wait for room.
    if remote.worker.busy_until > demand.now and (has_room or remote_prefill_min_tokens != 0):
        return queued
    reserved = reserve(decodes, demand, queued, remote.worker, remote_prefill_min_tokens)
    return reserved if reserved and reserved.prompt_worker == queued.prefill else in_place


def reserve(
    workers: Sequence[Candidate],
    demand: Demand,
    queued: Placement,
    prefill: Candidate,
    remote_prefill_min_tokens: int | None = None,
) -> Placement | None:
    """Choose who generates, for a prompt that has its turn on `prefill`. None if no one can.

    That worker keeps the stream if no decode worker has room, or if it alone would keep pace.
    """
    length = demand.prompt_length
    cached = demand.cached
    target = demand.tpot_target
    receivers = [w for w in able_decode_workers(workers, demand) if w.can_receive_from(prefill)]
    pace = prefill.forecast if prefill.forecast.token_seconds else _UNMEASURED
    receivers = _shortlist(receivers, demand, pace)
    roomy = [w for w in receivers if w.has_room(demand.new_tokens(w.address))]
    on_pace = [worker for worker in roomy if worker.keeps_pace(target)]
    can_keep = remote_prefill_min_tokens != 0 and prefill.max_length >= length + demand.max_tokens
    is_quick = prefill.keeps_pace(target) and prefill.forecast.least_gap_seconds <= target
    if can_keep and not on_pace and (not roomy or is_quick):
        return replace(queued, decode=prefill.address, prefill="", lacked_room=True)
    if not receivers:
        return None

    def cost(worker: Candidate) -> float:
        """In prompt tokens. A link counts only as far as it is slower than computing."""
        missing = length - cached.get(worker.address, 0)
        rate = worker.link_rates.get(prefill.id)
        link_tokens = missing / rate / pace.token_seconds if rate else 0
        load_tokens = demand.load_seconds(worker) / pace.token_seconds
        return max(missing, link_tokens) + load_tokens + _other_work(worker, demand)

    decode = min(_uncrowded(on_pace or roomy or receivers), key=cost)
    sender = prefill.address if _may_hand_off(decode, demand, remote_prefill_min_tokens) else ""
    if sender == decode.address:  # its role has changed
        sender = ""
    return replace(queued, decode=decode.address, prefill=sender, lacked_room=not on_pace)


def able_decode_workers(workers: Sequence[Candidate], demand: Demand) -> list[Candidate]:
    """The decode workers that could take the request."""
    length = demand.prompt_length + demand.max_tokens
    queue = demand.max_queue
    return [
        worker
        for worker in workers
        if worker.role == "decode"
        and worker.max_length >= length
        and worker.load - worker.max_num_seqs < queue
    ]


def _able_prefill_workers(
    workers: Sequence[Candidate], demand: Demand, decode: Candidate
) -> list[Candidate]:
    tokens = decode.hand_off_tokens(demand.prompt_length)
    return [
        worker
        for worker in workers
        if worker.role == "prefill"
        and worker.max_length >= tokens
        and worker.load - worker.max_num_seqs < demand.max_queue
        and decode.can_receive_from(worker)
    ]


def _fastest(workers: Sequence[Candidate]) -> Forecast:
    """The forecast of the measured worker that computes prompts fastest."""
    fastest = _UNMEASURED
    least = math.inf
    for worker in workers:
        seconds = worker.forecast.token_seconds
        if seconds < least and seconds:
            fastest = worker.forecast
            least = seconds
    return fastest


def _with_second_chances(pool: list[Candidate], demand: Demand) -> list[Candidate]:
    """The pool, with its fastest worker's speed given to each idle one that is being left out.

    A worker whose first steps happened to be slow would otherwise never be measured again. One
    that really is slow is tried only with prompts that it would still finish in time.
    """
    fastest = _fastest(pool)
    speed = {"token_seconds": fastest.token_seconds, "pair_seconds": fastest.pair_seconds}
    few = _LEFT_OUT_SHARE * sum([worker.recent for worker in pool]) / max(len(pool), 1)

    def with_chance(worker: Candidate) -> Candidate:
        if worker.load or worker.recent >= few:
            return worker
        held = demand.cached.get(worker.address, 0)
        seconds = worker.forecast.prompt_seconds(held, demand.prompt_length)
        if not 0 < seconds <= demand.deadline - demand.now:
            return worker
        return structs.replace(worker, forecast=structs.replace(worker.forecast, **speed))

    return list(map(with_chance, pool))


def _may_hand_off(decode: Candidate, demand: Demand, min_tokens: int | None) -> bool:
    length = demand.prompt_length
    held = demand.cached.get(decode.address, 0)
    return length - held >= (min_tokens or 0) and decode.hand_off_tokens(length) > held


def _shortlist(pool: list[Candidate], demand: Demand, pace: Forecast) -> list[Candidate]:
    """The likeliest workers of a large pool, by a rough count of the tokens in the way."""
    if len(pool) <= _SHORTLIST:
        return pool
    length = demand.prompt_length
    cached = demand.cached
    now = demand.now
    token_seconds = pace.token_seconds
    crowded = _crowded_load(pool)
    best = [(-math.inf, 0)] * _SHORTLIST  # a heap of negated tokens and places: the worst on top
    worst = math.inf
    for place, worker in enumerate(pool):
        load = worker.load
        missing = length - cached.get(worker.address, 0)
        tokens: float = missing + _PER_LIVE_REQUEST * load + _PER_RECENT_REQUEST * worker.recent
        if tokens >= worst:  # as most are, before the rest is added
            continue
        if load >= crowded or load >= worker.max_num_seqs or missing > worker.free_tokens:
            tokens += 2**29
        if demand.adapter and worker.lacks_adapter(demand):
            tokens += _ADAPTER_TOKENS
        if worker.busy_until > now:
            tokens += (worker.busy_until - now) / token_seconds
        if tokens < worst:
            heapq.heapreplace(best, (-tokens, -place))
            worst = -best[0][0]
    return [pool[-minus_place] for _, minus_place in sorted(best, reverse=True)]


def _crowded_load(pool: list[Candidate]) -> float:
    """No hit is worth joining a crowd: past this load, a popular prefix spreads to others."""
    return 1.25 * sum([worker.load for worker in pool]) / len(pool) + 2


def _uncrowded(decodes: list[Candidate]) -> list[Candidate]:
    crowded = _crowded_load(decodes)
    return [worker for worker in decodes if worker.load < crowded]


def _other_work(decode: Candidate, demand: Demand) -> int:
    tokens = _PER_LIVE_REQUEST * decode.load + _PER_RECENT_REQUEST * decode.recent
    if decode.lacks_adapter(demand):
        tokens += _ADAPTER_WAIT_TOKENS if decode.adapter_slots_full else _ADAPTER_TOKENS
    return tokens


def _long_queue_seconds(demand: Demand, fastest: Forecast) -> float:
    """The wait from which a queue is long. None is, if no worker could be on time anyway."""
    time_left = demand.deadline - demand.now
    held = max(demand.cached.values(), default=0)
    in_reach = fastest.prompt_seconds(held, demand.prompt_length) < time_left
    return time_left if in_reach and time_left > 0 else math.inf


def _queue_penalty(wait: float, long_queue: float, deferred_seconds: float) -> float:
    """What joining a queue costs other prompts, in seconds."""
    later = _LONG_QUEUE_WEIGHT * wait * min(wait / long_queue, 1)
    return later + _DEFERRED_WEIGHT * deferred_seconds


def _best_in_place(
    decodes: list[Candidate], demand: Demand, fastest: Forecast
) -> tuple[_Option, bool]:
    """The best decode worker to compute the prompt itself, and whether any has room."""
    length = demand.prompt_length
    cached = demand.cached
    now = demand.now
    time_left = demand.deadline - now
    long_queue = _long_queue_seconds(demand, fastest)
    best = None
    lowest = math.inf
    any_room = False
    for worker in _uncrowded(decodes):
        forecast = worker.forecast
        held = cached.get(worker.address, 0)
        seconds = (forecast if forecast.token_seconds else fastest).prompt_seconds(held, length)
        wait = max(0, worker.busy_until - now - forecast.deferred_seconds)
        start = max(wait, demand.load_seconds(worker))  # a load overlaps others' prompts
        cost = start + _IN_PLACE_WEIGHT * seconds
        cost += _queue_penalty(wait, long_queue, forecast.deferred_seconds)
        if worker.lacks_adapter(demand):
            cost += _ADAPTER_SECONDS
        fits = worker.has_room(demand.new_tokens(worker.address))
        if fits and worker.keeps_pace(demand.tpot_target):
            any_room = True
            if start + seconds + forecast.gap_seconds > time_left:
                cost += _MISS_SECONDS
        else:
            cost += 2 * _MISS_SECONDS
        # This only spreads streams within the pool: a hand-off would bring one here too.
        spread_cost = cost + _other_work(worker, demand) * fastest.token_seconds
        if spread_cost < lowest:
            best = _Option(worker, cost, wait, seconds)
            lowest = spread_cost
    assert best
    return best, any_room


def _best_prefill(
    senders: list[Candidate], demand: Demand, decode: Candidate, fastest: Forecast
) -> _Option | None:
    """The best prefill worker, supposing that its KV goes to `decode`."""
    length = demand.prompt_length
    cached = demand.cached
    now = demand.now
    missing = length - cached.get(decode.address, 0)
    # The last token waits for a step on the decode worker to end, and runs in the next.
    gap = decode.forecast.gap_seconds
    hand_off = _HAND_OFF_SECONDS + gap / 2 + max(gap, decode.forecast.least_gap_seconds)
    decode_load = demand.load_seconds(decode)
    long_queue = _long_queue_seconds(demand, fastest)
    best = None
    for worker in senders:
        forecast = worker.forecast
        # It must compute every earlier token that it lacks, however few it sends.
        held = cached.get(worker.address, 0)
        seconds = (forecast if forecast.token_seconds else fastest).prompt_seconds(held, length)
        wait = max(0, worker.busy_until - now - forecast.deferred_seconds)
        # Sending overlaps computing. A link that is not measured yet is given its chance.
        rate = decode.link_rates.get(worker.id)
        receiving = decode_load + (missing / rate if rate else 0)
        ttft = max(wait, demand.load_seconds(worker)) + max(seconds, receiving) + hand_off
        cost = ttft + _queue_penalty(wait, long_queue, forecast.deferred_seconds)
        cost += worker.recent * fastest.token_seconds
        if worker.lacks_adapter(demand):
            cost += _ADAPTER_SECONDS
        if not worker.has_room(demand.new_tokens(worker.address)):
            cost += 2 * _MISS_SECONDS
        elif now + ttft > demand.deadline:
            cost += _MISS_SECONDS
        if best is None or cost < best.cost:
            best = _Option(worker, cost, wait, seconds)
    return best
