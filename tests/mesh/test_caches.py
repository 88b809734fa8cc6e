"""Prefix caches in both pools. Blocks hold 16 tokens, and every prompt is handed off."""

import subprocess

import pytest

from tests.support import tiny
from tests.support.inline import Inline
from tests.support.processes import KVMESH, wait_until

SAMPLED = {"temperature": 0.9, "seed": 7}


@pytest.fixture
def ask(mesh, tiny_model, request):
    """Checks an answer's bits, and returns its tokens and what each worker did for it."""
    cold = Inline(tiny_model)

    def counts():
        return [
            mesh.metric("prefill", "prompt_tokens_computed_total"),
            mesh.metric("prefill", "kv_sent_bytes_total") / tiny.KV_BYTES_PER_TOKEN,
            mesh.metric("decode", "prompt_tokens_computed_total"),
            mesh.metric(None, "handoff_failures_total"),
        ]

    def ask(prompt, count=4, salt=request.node.name, n=1):
        before = counts()
        body = {"prompt": prompt, "max_tokens": count, "cache_salt": salt, "n": n, **SAMPLED}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        _, reply = mesh.http("/v1/completions", body)
        [expected], choice = cold.generate([prompt], count, **SAMPLED), reply["choices"][0]
        assert choice["token_ids"] == [token.id for token in expected]
        assert choice["logprobs"]["token_logprobs"] == [token.logprob for token in expected]
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        mesh.wait_idle()
        prefilled, moved, decoded, failed = (a - b for a, b in zip(counts(), before, strict=True))
        assert not failed
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return choice["token_ids"], (cached, prefilled, moved, decoded)

    return ask


def test_only_the_missing_blocks_move(ask):
    [prompt] = tiny.prompts([65])
    assert ask(prompt[:33])[1] == (0, 32, 32, 1)
    assert ask(prompt)[1] == (32, 32, 32, 1)
    assert ask(prompt)[1] == (64, 0, 0, 1)
    assert ask(prompt[:64])[1] == (48, 0, 0, 16)  # its last token cannot run in a shared block
    assert ask(prompt, salt="another tenant")[1] == (0, 64, 64, 1)


def test_a_second_turn_hits_the_first_turns_answer(ask):
    question, more = tiny.prompts([288, 64])
    answer, _ = ask(question, 33)
    # The prefill worker lacks the answer, and the block that it never had whole.
    assert ask(question + answer[:32] + more)[1] == (320, 383 - 272, 63, 1)


def test_the_prefill_worker_sends_from_its_own_cache(ask, mesh):
    [prompt] = tiny.prompts([99])
    ask(prompt)
    # A scored prompt is not handed off, so this fills the decode worker's cache alone.
    mesh.generate([5] * (199 * 16 - 1), 1, echo=True)
    assert ask(prompt)[1] == (0, 2, 98, 1)


def test_the_choices_of_a_request_share_one_prefill(ask):
    assert ask(tiny.prompts([161])[0], n=3)[1] == (0, 160, 160, 3)


def test_status_watch_follows_the_hit_rate_and_the_transport(ask, mesh):
    [prompt] = tiny.prompts([40])
    ask(prompt), ask(prompt)
    wait_until(lambda: all(worker.transports for worker in mesh.workers()))
    command = [*KVMESH, "status", "--watch", "--target", mesh.target]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        lines = [watch.stdout.readline() for _ in range(8)]
        watch.terminate()
    for table in lines[:4], lines[4:]:
        row = dict(zip(table[0].split(), table[2].split(), strict=True))
        [decode] = mesh.workers("decode")
        assert (row["POOL"], row["LINKS"], row["BLOCKS"]) == ("decode", "gloo", "0/200")
        assert row["HITS"] == f"{decode.prompt_tokens_cached / decode.prompt_tokens:.0%}"
        assert int(row["CACHED"]) == decode.blocks_cached > 0
