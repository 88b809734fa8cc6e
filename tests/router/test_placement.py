from kvmesh.router.placement import Candidate, Placement, place


def worker(name, load=0, fingerprint="same", max_length=100, **link_rates):
    role = "prefill" if name.startswith("p") else "decode"
    return Candidate(name, name, role, fingerprint, max_length, load, link_rates)


def test_the_least_loaded_of_each_pool_is_chosen():
    workers = [worker("d1", 3), worker("d2", 1), worker("p1", 2), worker("p2", 0)]
    assert place(workers, 20, 5, 0) == Placement("d2", "p2")


def test_a_worker_that_is_too_short_or_has_other_weights_is_passed_over():
    workers = [
        worker("d1", max_length=24),
        worker("d2", 9, max_length=25),
        worker("p1", max_length=18),
        worker("p2", fingerprint="other"),
    ]
    assert place(workers, 20, 5, 0) == Placement("d2")
    assert place(workers, 19, 5, 0) == Placement("d1", "p1")
    assert place(workers, 20, 6, 0) is None


def test_short_prompts_are_prefilled_in_place():
    workers = [worker("d"), worker("p")]
    assert [place(workers, length, 1, 0).prefill for length in (1, 2)] == ["", "p"]
    assert [place(workers, length, 1, 32).prefill for length in (31, 32)] == ["", "p"]


def test_a_much_slower_link_is_used_only_when_the_fast_one_has_a_queue():
    def chosen(queue, slow_rate):
        workers = [worker("d", p1=slow_rate, p2=40e9), worker("p1"), worker("p2", queue)]
        return place(workers, 20, 5, 0).prefill

    assert [chosen(0, 1e9), chosen(8, 1e9), chosen(10, 1e9), chosen(1, 20e9)] == [
        "p2",
        "p2",
        "p1",
        "p1",
    ]
