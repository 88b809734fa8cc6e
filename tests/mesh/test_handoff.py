"""Hand-offs from one prefill worker to one decode worker."""

from tests.support import tiny
from tests.support.inline import Inline
from tests.support.processes import serve, wait_until

LENGTHS = [1, 2, 15, 16, 17, 32, 33, 101, 102, 500, 2000]
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7}


def alone(model, prompts, count):
    inline = Inline(model)
    runs = [inline.generate([prompt], count, **SAMPLED)[0] for prompt in prompts]
    return [([token.id for token in run], [token.logprob for token in run]) for run in runs]


def test_handed_off_prompts_give_the_tokens_of_transformers(mesh, tiny_judge):
    prompts = tiny.prompts(LENGTHS)
    with mesh.handing_off(prompts, tiny.KV_BYTES_PER_TOKEN):
        answers = mesh.generate_all(prompts, 8)
    for prompt, answer in zip(prompts, answers, strict=True):
        tiny_judge.check(prompt, *answer, 8)
    assert mesh.metric("prefill", "links_opened_total gloo") == 1
    assert mesh.metric("prefill", "tokens_generated_total") == 0


def test_a_hand_off_changes_no_bit(mesh, tiny_model):
    prompts = tiny.prompts(LENGTHS[:-1], seed=1)
    with mesh.handing_off(prompts, tiny.KV_BYTES_PER_TOKEN):
        assert mesh.generate_all(prompts, 20, **SAMPLED) == alone(tiny_model, prompts, 20)


def test_generations_that_outgrow_the_cache_change_no_bit(mesh, tiny_model):
    # The prompts are short, or one answer could end before the last has begun.
    prompts = tiny.prompts([190] * 8, seed=2)
    before = mesh.metric("decode", "preemptions_total")
    assert mesh.generate_all(prompts, 400, **SAMPLED) == alone(tiny_model, prompts, 400)
    assert mesh.metric("decode", "preemptions_total") > before


def test_a_request_that_fills_the_cache_is_served_and_a_larger_one_refused(mesh):
    [prompt] = tiny.prompts([199 * 16 - 3])
    status, reply = mesh.http("/v1/completions", {"prompt": prompt, "max_tokens": 4})
    assert status == 400 and "3184 tokens" in reply["error"]["message"]
    with mesh.handing_off([prompt], tiny.KV_BYTES_PER_TOKEN):
        assert len(mesh.generate(prompt, 3)[0]) == 3


def test_cancelling_everything_in_every_phase_frees_every_block(mesh, tiny_judge):
    prompts = tiny.prompts([3, 900, 900, 40, 900, 900])
    calls = [mesh.stream(token_ids=prompt, ignore_eos=True) for prompt in prompts]
    next(calls[0])
    wait_until(lambda: mesh.metric("decode", "requests_waiting"))
    for call in calls:
        call.cancel()
    mesh.wait_idle()
    wait_until(lambda: not any(worker.blocks_used for worker in mesh.workers()))
    with mesh.handing_off(prompts[:2], tiny.KV_BYTES_PER_TOKEN):
        for prompt in prompts[:2]:
            tiny_judge.check(prompt, *mesh.generate(prompt, 4), 4)


def test_the_grpc_transport_carries_a_16_bit_cache(tiny_model):
    prompts = tiny.prompts([17, 3000])
    inline = Inline(tiny_model, dtype="bfloat16")
    expected = [[(t.id, t.logprob) for t in run] for run in inline.generate(prompts, 8)]
    with serve(tiny_model, "--transport", "grpc", "--dtype", "bfloat16") as mesh:
        with mesh.handing_off(prompts, tiny.KV_BYTES_PER_TOKEN // 2):
            answers = mesh.generate_all(prompts, 8)
        assert [list(zip(*answer, strict=True)) for answer in answers] == expected
        assert mesh.metric("prefill", "links_opened_total grpc") == 1
