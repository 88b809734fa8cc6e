import math

import pytest
from msgspec.structs import replace

from kvmesh.config.settings import RouterSettings
from kvmesh.core.forecast import Forecast
from kvmesh.router.scheduling.candidate import Candidate, Demand, Placement
from kvmesh.router.scheduling.placement import place, reserve
from kvmesh.router.scheduling.policy import Policy

FULL = {"load": 1, "free_tokens": 100}


def worker(name, token=0.001, gap=0, least_gap=0.01, deferred=0, **fields):
    """By default it is idle, and a prompt of 1,000 tokens takes it a second."""
    role = "prefill" if name.startswith("p") else "decode"
    forecast = Forecast(0, deferred, token, gap_seconds=gap, least_gap_seconds=least_gap)
    usual = {"fingerprint": "same", "max_length": 10_000, "free_tokens": 10_000}
    return Candidate(name, name, role, **{**usual, "forecast": forecast, **fields})


def words(placement):
    """The decode worker, or "?" if it is left for later, and then any prefill worker."""
    return placement and f"{placement.decode or '?'} {placement.prefill}".strip()


def chosen(*workers, length=1000, min_tokens=None, deadline=math.inf, **cached):
    return words(place(workers, Demand(length, 5, cached, deadline=deadline), min_tokens))


def reserved(prefill, *decodes, min_tokens=None, **cached):
    demand = Demand(1000, 5, cached, tpot_target=0.1)
    return words(reserve(decodes, demand, Placement("", prefill.address), prefill, min_tokens))


def test_the_least_busy_of_each_pool_is_chosen():
    decodes = worker("d1", load=3), worker("d2", load=1)
    assert chosen(*decodes, worker("p1", busy_until=0.1), worker("p2")) == "d2 p2"


def test_a_prompt_that_must_queue_gets_no_decode_worker_yet():
    assert chosen(worker("d"), worker("p", busy_until=0.5)) == "? p"
    assert chosen(worker("d"), worker("p", busy_until=0.5), min_tokens=0) == "? p"


def test_a_decode_worker_computes_the_prompt_if_it_would_be_much_sooner_or_alone_in_time():
    assert chosen(worker("d"), worker("p", busy_until=1.5)) == "d"
    assert chosen(worker("d"), worker("p", busy_until=0.5), deadline=1.2) == "d"
    assert chosen(worker("d"), worker("p", busy_until=0.5), deadline=0.9) == "? p"  # both miss
    assert chosen(worker("d", token=0.004), worker("p", busy_until=5)) == "? p"


def test_a_queue_counts_for_more_as_it_nears_a_target_that_is_in_reach():
    workers = worker("d"), worker("p", busy_until=0.7)
    assert [chosen(*workers, deadline=each) for each in (60, 2, 0.9)] == ["? p", "d", "? p"]


def test_a_load_from_host_memory_is_weighed_against_computing():
    def choose(load_seconds, *others, name="d", free_tokens=10_000, **on_device):
        holder = worker(name, load=1, free_tokens=free_tokens)
        holder = replace(holder, forecast=replace(holder.forecast, load_seconds=load_seconds))
        demand = Demand(1000, 5, {name: 900, **on_device}, offloaded={name: 900})
        return words(place([holder, *others], demand))

    assert choose(0.0001, worker("d2"), worker("p")) == "d"
    assert choose(0.003, worker("d2")) == "d2"
    assert choose(0.0001, worker("d2", load=1), d2=900) == "d2"
    assert choose(0.0001, worker("d2"), free_tokens=500) == "d2"  # a load needs blocks
    assert choose(0.0001, worker("d"), worker("p2"), name="p") == "d p"
    assert choose(0.0015, worker("d"), worker("p2"), name="p") == "d p2"


def test_a_prompt_passes_those_that_are_deferred():
    passable = worker("p2", busy_until=0.9, deferred=0.8)
    assert chosen(worker("d", token=1), worker("p1", busy_until=0.6), passable) == "? p2"


def test_a_prompt_that_takes_less_than_a_hand_off_stays_in_place():
    assert [chosen(worker("d"), worker("p"), length=n) for n in (10, 30)] == ["d", "d p"]


def test_a_worker_that_is_too_short_or_has_other_weights_is_passed_over():
    workers = [
        worker("d1", max_length=24),
        worker("d2", load=1, max_length=25),
        worker("p1", max_length=18),
        worker("p2", fingerprint="other"),
    ]
    found = [chosen(*workers, length=length, min_tokens=0) for length in (19, 20, 21)]
    assert found == ["d1 p1", "d2", None]


def test_a_cached_prefix_is_weighed_against_queued_work_and_free_blocks():
    assert chosen(worker("d1"), worker("d2", load=1, busy_until=0.3), d2=800) == "d2"
    assert chosen(worker("d1"), worker("d2", load=1, busy_until=1.9), d2=800) == "d1"
    assert chosen(worker("d1"), worker("d2", **FULL), d2=800) == "d1"
    assert chosen(worker("d"), worker("p1"), worker("p2", busy_until=0.3), p2=800) == "? p2"
    assert chosen(worker("d"), worker("p"), d=900) == "d"  # it would compute 1,000 to send 100


def test_the_best_of_a_large_pool_is_found_wherever_it_is_listed():
    full = [worker(f"d{n}", **FULL) for n in range(50)]
    busy = [worker(f"p{n}", busy_until=0.5) for n in range(50)]
    assert chosen(*full, *busy, worker("d", load=2), worker("p")) == "d p"
    assert chosen(*full, *busy, worker("d", load=2), worker("p"), p49=990) == "? p49"
    assert reserved(worker("p"), *full, worker("d", load=2)) == "d p"


def test_a_popular_prefix_spreads():
    workers = {name: worker(name) for name in ("d1", "d2", "d3", "d4")}
    for _ in range(100):
        name = chosen(*workers.values(), d1=992)
        workers[name] = replace(workers[name], load=workers[name].load + 1)
    assert 25 < workers["d1"].load < 1.5 * 25


@pytest.mark.parametrize(
    ("prefill", "options", "expected"),
    [
        ({}, {"length": 31}, "d"),
        ({"token": 1}, {"length": 32}, "d p"),  # it is idle, so its speed does not count
        ({}, {"d": 976, "p": 976}, "d"),
        ({}, {"d": 960}, "d p"),
        ({"busy_until": 5}, {}, "d"),
        ({"busy_until": 5}, {"min_tokens": 0}, "? p"),
        ({}, {"length": 2, "min_tokens": 0}, "d p"),
        ({}, {"length": 1, "min_tokens": 0}, "d"),
    ],
)
def test_a_given_threshold_keeps_its_meaning(prefill, options, expected):
    options = {"min_tokens": 32, **options}
    assert chosen(worker("d"), worker("p", **prefill), **options) == expected


def test_a_slow_link_is_shunned():
    assert chosen(worker("d", link_rates={"p1": 100}), worker("p1"), worker("p2")) == "d p2"
    assert chosen(worker("d", link_rates={"p": 100}), worker("p")) == "d"
    assert (
        reserved(worker("p"), worker("d1", link_rates={"p": 100}), worker("d2", load=1)) == "d2 p"
    )


def test_a_worker_that_is_not_measured_yet_is_taken_for_the_fastest():
    busy = worker("p1", token=1e-5, busy_until=0.005)
    assert chosen(worker("d"), busy, worker("p2", token=0)) == "d p2"
    assert chosen(worker("d", token=0), worker("p", token=0)) == "d p"


@pytest.mark.parametrize(("pool", "others"), [("d", []), ("p", [worker("d", token=0.1)])])
def test_a_worker_that_once_measured_slow_is_tried_again_where_that_is_safe(pool, others):
    def choose(deadline=5, **fields):
        slow = worker(f"{pool}-slow", token=0.004, **fields)
        return chosen(worker(f"{pool}-fast", recent=20), slow, *others, deadline=deadline)

    assert choose(recent=0).endswith("slow")
    assert choose(recent=15).endswith("fast")  # it has its share
    assert choose(recent=0, load=1).endswith("fast")  # it is being measured
    assert choose(recent=0, deadline=3).endswith("fast")  # it may really take 4 s


def test_a_worker_with_no_link_to_spare_keeps_to_the_prefill_workers_that_it_has():
    decode = worker("d", link_rates={"p2": 1e6}, links_full=True)
    assert chosen(decode, worker("p1"), worker("p2", load=1, recent=9)) == "d p2"
    assert chosen(decode, worker("p1")) == "d"
    assert reserved(worker("p1"), decode, worker("d2", load=9)) == "d2 p1"
    assert reserved(worker("p1"), decode, min_tokens=0) is None


@pytest.mark.parametrize("full", [FULL, {"load": 4, "max_num_seqs": 4}, {"load": 9, "gap": 0.2}])
def test_a_prefill_worker_keeps_the_stream_only_if_no_decode_worker_has_room(full):
    assert reserved(worker("p"), worker("d1", **full), worker("d2", load=20)) == "d2 p"
    assert reserved(worker("p"), worker("d", **full)) == "p"
    assert reserved(worker("p", max_length=1004), worker("d", **full)) == "d p"
    assert reserved(worker("p"), worker("d", **full), min_tokens=0) == "d p"


def test_a_stream_is_not_kept_for_a_pace_that_the_prefill_worker_lacks_too():
    assert reserved(worker("p", gap=0.2), worker("d", load=9, gap=0.2)) == "d p"
    assert reserved(worker("p"), worker("d", load=9, gap=0.3, least_gap=0.2)) == "d p"
    assert reserved(worker("p", least_gap=0.2), worker("d", load=9, gap=0.2)) == "d p"


def test_a_decode_worker_is_full_once_a_few_more_streams_would_miss_the_target():
    assert reserved(worker("p"), worker("d", load=9, gap=0.085)) == "p"
    assert reserved(worker("p"), worker("d", load=90, gap=0.085)) == "d p"


def test_a_decode_worker_with_time_for_few_streams_is_not_full_at_half_of_them():
    assert reserved(worker("p"), worker("d", load=5, gap=0.055)) == "d p"


def test_extra_choices_take_no_room_from_another_request():
    assert reserved(worker("p"), worker("d", load=4, extra_choices=3, max_num_seqs=4)) == "d p"


def test_a_prompt_that_may_not_be_kept_waits_for_room_before_it_runs():
    assert chosen(worker("d", **FULL), worker("p", busy_until=1), min_tokens=0) == "d p"
    assert chosen(worker("d", **FULL), worker("p", busy_until=1)) == "? p"
    assert chosen(worker("d", **FULL), worker("p")) == "p"


def test_a_decode_worker_that_has_cached_the_prompt_needs_no_hand_off():
    assert reserved(worker("p"), worker("d1"), worker("d2", load=1), d2=999) == "d2"


def test_a_full_queue_takes_no_more():
    def placed(decode_load, prefill_load):
        workers = (
            worker("d", load=decode_load, max_num_seqs=4),
            worker("p", load=prefill_load, max_num_seqs=4),
        )
        return place(workers, Demand(100, 5, max_queue=2), 0)

    assert [placed(5, 5), placed(5, 6), placed(6, 0)] == [Placement("d", "p"), Placement("d"), None]


def test_requests_on_prefill_workers_count_against_the_decode_workers_queues():
    policy = Policy(RouterSettings(max_queued_requests=2))
    workers = [worker("d1", load=4, max_num_seqs=4), worker("d2", load=9, max_num_seqs=4)]
    assert [policy.admits(workers, outside, 1) for outside in (1, 2)] == [True, False]


def test_only_whole_multiples_are_handed_off():
    workers = worker("d", hand_off_multiple=4), worker("p")
    found = [chosen(*workers, length=length, min_tokens=0) for length in (3, 4)]
    assert found == ["d", "d p"]
    assert chosen(*workers, length=19, min_tokens=0, d=16) == "d"
