"""Adapters in a mesh of real processes: the routes, hand-offs, other routers and failover."""

import json
import shutil
import signal

import grpc
import pytest

import kvmesh
from kvmesh.v1 import admin_pb2, admin_pb2_grpc
from tests.support import adapters, tiny
from tests.support.fleet import WorkerSlot, await_ready, fleet, status_of
from tests.support.processes import route, run_kvmesh, scrape, serve, wait_until

PROMPTS = tiny.prompts([40, 23, 5])
SAMPLED = {"temperature": 1.0, "seed": 3}


def load(mesh, name, path, **fields):
    return mesh.http("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})


def names(mesh):
    return [card["id"] for card in mesh.http("/v1/models")[1]["data"]]


def alone(model, folder, prompt, count, **sampling):
    with kvmesh.LLM(model, lora_modules={"it": folder}, device="cpu", kv_blocks=100) as llm:
        fields = {"max_tokens": count, "ignore_eos": True, "progress": False, **sampling}
        [answer] = llm.generate(prompt, model="it", **fields)
    return answer.token_ids, answer.logprobs


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return [adapters.save_random(tiny_model, tmp_path_factory.mktemp("a"), i) for i in range(3)]


@pytest.fixture(scope="module")
def mesh(tiny_model, folders):
    """It has more adapters than slots, and two router processes."""
    listed = f"a={folders[0]}", json.dumps({"name": "b", "path": str(folders[1])})
    flags = "--enable-lora", "--lora-modules", *listed, "--max-loras", 1, "--prefill-tp", 2
    flags += "--served-model-name", "tiny", "--kv-blocks", 200, "--router-processes", 2
    with serve(tiny_model, *flags) as mesh:
        # The channel may have reached the process that has not heard from both workers yet.
        wait_until(lambda: [w.state for w in mesh.workers()] == [admin_pb2.WORKER_STATE_READY] * 2)
        yield mesh


@pytest.mark.slow
def test_a_handed_off_request_has_its_adapters_bits(mesh, tiny_model, tiny_judge, folders):
    with mesh.handing_off(PROMPTS * 2, tiny.KV_BYTES_PER_TOKEN):
        answers = [mesh.generate_all(PROMPTS, 8, model=name) for name in "ab"]
    for folder, own in zip(folders, answers, strict=False):
        judge = adapters.merged(tiny_judge, folder)
        for prompt, answer in zip(PROMPTS, own, strict=True):
            judge.check(prompt, *answer, 8)
    assert alone(tiny_model, folders[1], PROMPTS[0], 8, temperature=0) == answers[1][0]
    assert mesh.metric("decode", "lora_slot_fills_total") >= 2


@pytest.mark.slow
def test_every_api_names_the_adapter(mesh):
    assert names(mesh)[:3] == ["tiny", "a", "b"]
    assert mesh.http("/v1/models/a")[1]["parent"] == "tiny"
    chat = {"model": "b", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    response = {"model": "b", "input": "Hello", "max_output_tokens": 2}
    for path, body in ("chat/completions", chat), ("messages", chat), ("responses", response):
        assert mesh.http(f"/v1/{path}", body)[1]["model"] == "b"
    status, reply = mesh.http("/v1/chat/completions", {**chat, "model": "c"})
    assert status == 404 and "'tiny' or 'a' or 'b'" in reply["error"]["message"]
    with kvmesh.Client(mesh.target) as client:
        assert client.model().adapters[:2] == ["a", "b"]


@pytest.mark.slow
def test_a_reload_under_one_name_shares_no_kv(mesh, tiny_model, tiny_judge, tmp_path):
    def complete():
        """On a new connection, which may reach either of the router's processes."""
        body = {"model": "mine", "prompt": PROMPTS[0], "max_tokens": 6, "temperature": 0}
        status, reply = mesh.http("/v1/completions", {**body, "return_token_ids": True})
        if status != 200:
            return status
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["token_ids"], cached

    for seed in 10, 11:
        adapters.save_random(tiny_model, tmp_path, seed)
        expected, _ = adapters.merged(tiny_judge, tmp_path).greedy(PROMPTS[0], 6)
        assert load(mesh, "mine", tmp_path, load_inplace=seed == 11)[0] == 200
        (tmp_path / adapters.WEIGHTS).unlink()  # the workers have read it
        assert [complete() for _ in range(4)] == [(expected, 0), *[(expected, 32)] * 3]
    assert mesh.http("/v1/unload_lora_adapter", {"lora_name": "mine"})[0] == 200
    assert [complete() for _ in range(4)] == [404] * 4


@pytest.mark.slow
def test_a_load_that_is_refused_changes_nothing(mesh, tiny_model, folders, tmp_path):
    before = names(mesh)
    adapters.save_random(tiny_model, tmp_path, use_dora=True)
    for name, path, named in [
        ("a", folders[2], "load_inplace"),
        ("tiny", folders[2], "the model's name"),
        ("two\nlines", folders[2], "printable"),
        ("dora", tmp_path, "use_dora"),
        ("absent", tmp_path / "absent", "is not a folder"),
    ]:
        status, reply = load(mesh, name, path)
        assert status == 400 and named in reply["error"]["message"]
    assert mesh.http("/v1/load_lora_adapter", {"lora_name": "x"})[0] == 400
    assert mesh.http("/v1/unload_lora_adapter", {"lora_name": "tiny"})[0] == 404
    assert names(mesh) == before


@pytest.mark.slow
def test_a_listed_adapter_that_is_refused_stops_the_start(tiny_model, tmp_path):
    adapters.save_random(tiny_model, tmp_path, rank=17)
    done = run_kvmesh("decode", tiny_model, "--device", "cpu", "--lora-modules", f"big={tmp_path}")
    assert done.returncode and "'big' is refused" in done.stderr
    assert "--max-lora-rank 16" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_late_routers_and_workers_learn_and_a_stream_fails_over(tiny_model, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "adapter")
    expected = alone(tiny_model, folder, PROMPTS[0], 150, **SAMPLED)
    flags = "--enable-lora", "--kv-blocks", 100, "--no-speculation"
    slots = [WorkerSlot("decode", tiny_model, *flags, step_seconds=0.05) for _ in range(2)]
    with fleet(tiny_model, *slots) as mesh:
        await_ready(mesh, *slots)
        admin = admin_pb2_grpc.AdminStub(mesh.channel)
        admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="a", path=str(folder)), 30)

        # The stream keeps its weights through a reload and the loss of its worker.
        fields = {"max_tokens": 150, "ignore_eos": True, "logprobs": 0, **SAMPLED}
        call = mesh.stream(token_ids=PROMPTS[0], model="a", **fields)
        responses = [next(call)]
        assert load(mesh, "a", folders[1], load_inplace=True)[0] == 200
        lost = wait_until(lambda: [s for s in slots if status_of(mesh, s).requests_running])[0]
        [other] = set(slots) - {lost}
        lost.signal(signal.SIGKILL)
        lost.await_exit(-signal.SIGKILL)
        wait_until(lambda: status_of(mesh, lost).state == admin_pb2.WORKER_STATE_LOST)
        responses += call
        assert scrape(mesh.url + "/metrics")["kvmesh_failovers_total lost"] == 1
        tokens = [response.token_ids[0] for response in responses]
        assert (tokens, [each.logprobs[0].chosen.logprob for each in responses]) == expected

        # A worker that starts later cannot read an adapter that is gone, so the other serves it.
        assert load(mesh, "gone", folder)[0] == 200
        shutil.rmtree(folder)
        reloaded = mesh.generate(PROMPTS[1], 3, model="a")
        lost.start()
        ask = admin_pb2.GetStatusRequest()
        wait_until(
            lambda: status_of(mesh, other).id in admin.GetStatus(ask, 10).adapters[0].workers
        )
        await_ready(mesh, lost)
        turns = ("--placement", "round-robin")
        with route(tiny_model, lost, other, flags=turns) as second:
            for _ in range(2):
                assert second.generate(PROMPTS[0], 3, model="gone", **SAMPLED)[0] == tokens[:3]
        assert scrape(status_of(mesh, lost).metrics_url)["kvmesh_lora_read_failures_total"] >= 1

        # A router that knows only that worker hears of both adapters from it.
        with route(tiny_model, lost) as third:
            assert names(third)[1:] == ["a", "gone"]
            assert third.generate(PROMPTS[1], 3, model="a") == reloaded
            with pytest.raises(grpc.RpcError, match="'gone' cannot be read"):
                third.generate(PROMPTS[1], 3, model="gone")
            admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"), 10)
            assert names(third)[1:] == ["gone"]
