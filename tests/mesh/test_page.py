"""The router's page in headless Chromium, against real processes."""

import json
import os
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, visit
from tests.support.crowd import crowd
from tests.support.processes import route, serve

MARKUP = "<img src=x onerror=document.title=1><b>&amp;</b>"
OTHER_NAME = "llm.test"  # the browser takes it for 127.0.0.1


@pytest.fixture(scope="module")
def browser():
    with chromium(f"--host-resolver-rules=MAP {OTHER_NAME} 127.0.0.1") as browser:
        yield browser


@pytest.fixture(scope="module")
def own_mesh(tiny_model, browser):
    flags = "--served-model-name", MARKUP, "--kv-blocks", 400, "--no-speculation"
    with serve(tiny_model, *flags, env={"KVMESH_MESH_TOKEN": "token"}) as mesh:
        yield mesh


@pytest.fixture
def page(browser, own_mesh):
    with visit(browser, own_mesh.url) as page:
        expect(page.locator(".worker[data-state=ready]")).to_have_count(2)
        yield page


def another_router(model, mesh, *flags):
    """A router of its own, in front of the same workers."""
    workers = [
        SimpleNamespace(role=role, address=worker.address, wait_for=mesh.process.wait_for)
        for role in ("prefill", "decode")
        for worker in mesh.workers(role)
    ]
    return route(model, *workers, flags=flags, env={"KVMESH_MESH_TOKEN": "token"})


def say(page, text, request_id="", **fields):
    """Send a message. Its call gains `fields`, by which a random model gives a known answer."""

    def amend(call):
        body = call.request.post_data_json | fields
        headers = call.request.headers | {"x-request-id": request_id}
        call.continue_(post_data=json.dumps(body), headers=headers)

    page.route("**/v1/chat/completions", amend, times=1)
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def stages(page):
    return page.locator("#chat-timeline .legend > span")


def starting_with(*words):
    return [re.compile(f"^{word}") for word in words]


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_chat_is_answered_and_its_timeline_and_its_kv_appear(page, own_mesh):
    fields = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    messages = []
    for text in "Hello world", "And then?":
        say(page, text, **fields)
        expect(page.locator("#wires .transfer .flowing")).to_have_count(1)
        expect(page.locator("#send")).to_have_text("Send")
        messages.append({"role": "user", "content": text})
        reply = own_mesh.http("/v1/chat/completions", {"messages": messages, **fields})[1]
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        assert page.locator(".answer").last.text_content() == messages[-1]["content"]
    # There is no transfer stage if all the KV had arrived when the prefill ended.
    expected = starting_with("accept", "queue", "prefill", "decode")
    expect(stages(page).filter(has_not_text="transfer")).to_have_text(expected)
    expect(page.locator("#rows .pill.completed")).to_have_count(4)
    expect(page.locator("#outcomes .headline")).to_have_text("4 completed")
    expect(page.locator("#ttft .note")).to_contain_text("within the target of 2 s")
    expect(page.locator("#ttft .curve:not([d=''])")).not_to_have_count(0)
    expect(page.locator("#wires")).to_contain_text("KV · gloo")

    chart = page.locator("#throughput svg")
    chart.hover(position={"x": chart.bounding_box()["width"] - 5, "y": 50})
    expect(page.locator("#ttft header")).to_contain_text("2 s ago")
    page.locator("button.row").first.click()
    for worker in own_mesh.workers():
        expect(page.locator(".details")).to_contain_text(worker.id)
    assert "Hello" not in page.locator("#requests").text_content()
    expect(page.locator("#wires .transfer .flowing")).to_have_count(0)


def test_markup_in_an_answer_a_request_id_or_the_models_name_is_text(page):
    say(page, MARKUP, MARKUP, structured_outputs={"choice": [MARKUP]})
    for part in ".question", ".answer", "#model", "#rows .id":
        expect(page.locator(part).first).to_have_text(MARKUP)
    page.locator("button.row").first.click()
    expect(page.locator(".details")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 1  # the logo
    assert page.title() == f"{MARKUP} · kvmesh"


def test_an_answer_streams_through_its_workers_death_which_is_shown_lost_and_back(page, own_mesh):
    [worker] = own_mesh.workers("decode")
    card = page.locator(".pool.decode .worker")
    answer = page.locator(".answer")
    say(page, "Go on", max_tokens=4000, ignore_eos=True)
    expect(answer).not_to_be_empty()
    os.kill(worker.pid, signal.SIGSTOP)  # or its successor might be ready between two refreshes
    expect(card).to_have_attribute("data-state", "lost")
    expect(card).to_contain_text(f"{worker.id}lost")
    expect(stages(page).last).to_contain_text("failover")
    expect(page.locator("#send")).to_have_text("Stop")
    expect(page.locator("#outcomes .note")).to_contain_text("1 failover")
    begun = answer.text_content()

    os.kill(worker.pid, signal.SIGKILL)
    expect(card).to_have_attribute("data-state", "ready")
    expect(card).not_to_contain_text(worker.id)
    expect(answer).not_to_have_text(begun)
    assert answer.text_content().startswith(begun)
    expect(stages(page).nth(-2)).to_contain_text("failover")


def test_an_error_is_shown_and_stop_cancels_an_answer(page, own_mesh):
    say(page, "Hello", max_tokens=5000)
    expect(page.locator(".reply .note")).to_contain_text("maximum context length")
    expect(page.locator("#rows .pill").first).to_have_text("refused 400")
    [worker] = own_mesh.workers("decode")
    os.kill(worker.pid, signal.SIGSTOP)
    say(page, "Hello")
    expect(page.locator("#rows .pill").first).to_have_text("running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#rows .pill").first).to_have_text("cancelled")
    os.kill(worker.pid, signal.SIGCONT)


def test_with_keys_nothing_is_shown_without_the_right_one(browser, own_mesh, tiny_model):
    with (
        another_router(tiny_model, own_mesh, "--api-key", "api", "--admin-key", "admin") as locked,
        visit(browser, locked.url) as page,
    ):

        def shows_nothing():
            expect(page.locator("#gate")).to_contain_text("Enter its admin key")
            return not re.search(f"worker-|{tiny_model.name}", page.content())

        def enter(key):
            page.locator("#key").fill(key)
            page.keyboard.press("Enter")

        assert shows_nothing()
        enter("api")
        expect(page.locator("#gate")).to_contain_text("That is not its admin key")
        assert shows_nothing()
        enter("admin")
        expect(page.locator(".card.worker")).to_have_count(2)
        expect(page.locator(".pool.router")).to_contain_text("1 more router process")
        page.get_by_label("API key for the chat").fill("api")
        say(page, "Hello", structured_outputs={"choice": ["Yes"]})
        expect(page.locator(".answer")).to_have_text("Yes")
        with page.expect_navigation():
            page.get_by_role("button", name="Forget the key").click()
        assert shows_nothing()


def test_it_says_when_its_origin_is_not_allowed(browser, own_mesh):
    origin = f"http://{OTHER_NAME}:{own_mesh.http_port}"
    with visit(browser, origin) as page:
        expect(page.get_by_role("alert")).to_contain_text(f"--allowed-origins {origin}")
        assert "worker-" not in page.content()


@pytest.mark.slow
def test_it_says_when_the_router_does_not_answer_and_then_goes_on(page, own_mesh):
    [router] = [process for process in own_mesh.process.family() if "router" in process.cmdline()]
    router.suspend()
    expect(page.get_by_role("alert")).to_contain_text("The router does not answer")
    router.resume()
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.get_by_role("alert")).not_to_contain_text("does not answer")


@pytest.mark.slow
def test_it_draws_each_router_behind_a_proxy_and_sums_their_processes(page, own_mesh, tiny_model):
    with another_router(tiny_model, own_mesh, "--router-processes", 2) as other:
        turns = [own_mesh.url, other.url]

        def in_turn(call):
            turns.reverse()
            url = call.request.url.replace(own_mesh.url, turns[0])
            call.fulfill(response=call.fetch(url=url))

        for _ in range(6):
            other.http("/v1/completions", {"prompt": [5], "max_tokens": 1})
        page.route("**/page/state*", in_turn)
        expect(page.locator("[data-router]")).to_have_count(2)
        page.locator("[data-router]", has_text="2 processes").click()
        expect(page.locator("#outcomes .headline")).to_have_text("6 completed")
        expect(page.locator("button.row")).to_have_count(6)
        page.unroute_all(behavior="wait")


@pytest.mark.slow
def test_a_hundred_workers_fit_one_screen_and_a_narrow_window(browser, tiny_model):
    with ExitStack() as stack:
        _, many = stack.enter_context(crowd(tiny_model, 20, 78))
        doomed, few = stack.enter_context(crowd(tiny_model, 0, 2))
        mesh = stack.enter_context(route(tiny_model, *many, *few))
        page = stack.enter_context(visit(browser, mesh.url))
        expect(page.locator(".tile")).to_have_count(100)
        doomed.kill()
        expect(page.locator(".pool.decode")).to_contain_text("78 of 80 ready")
        expect(page.locator(".pool.decode .worker")).to_have_attribute("data-state", "lost")
        drawing = page.locator("#mesh").bounding_box()
        assert drawing["y"] + drawing["height"] < page.viewport_size["height"]

        page.locator(f"[data-address='{many[50].address}']").click()
        expect(page.locator(".pool.decode .worker")).to_contain_text(many[50].address)
        expect(page.locator(".pool.prefill .tile.peer")).to_have_count(16)
        for width in 1280, 900, 360:
            page.set_viewport_size({"width": width, "height": 900})
            assert not overflows(page)
            assert page.locator(".tile").first.bounding_box()["width"] >= 24
