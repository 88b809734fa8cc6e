"""With any drafter, tokens and logprob bits are those of plain generation."""

import json

import pytest
import torch

import kvmesh
from kvmesh.config.checkpoint import Checkpoint
from kvmesh.config.settings import TextSettings
from kvmesh.core.output import Token
from kvmesh.core.request import EngineRequest
from kvmesh.core.sampling_params import SamplingParams
from kvmesh.core.token_masks import mask_of, mask_size
from kvmesh.engine.sequence import Chunk, Sequence
from kvmesh.frontend.structured import grammar
from kvmesh.frontend.text_model import TextModel
from kvmesh.generation.speculative.method import _kept_samples
from kvmesh.models.families import describe
from tests.support import drafters, families, tiny
from tests.support.inline import Inline
from tests.support.speculation import ERROR_RATES, Oracle, always_draft

SLOW = pytest.mark.slow
FOUR_TOKENS = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
FEW_TOKENS = tuple((token, 30.0) for token in (40, 41, 42))  # a bias that n-grams can guess under


@pytest.fixture(autouse=True)
def _masks_are_never_short_of_time(monkeypatch):
    monkeypatch.setattr("kvmesh.engine.grammar_matchers._SLOW_SECONDS", 600)
    monkeypatch.setattr("kvmesh.engine.grammar_matchers._DRAFT_SECONDS", 600)


@pytest.fixture(scope="module")
def requests(tiny_model):
    """One for each thing that a sample depends on, or that ends an answer."""
    checkpoint = Checkpoint.open(str(tiny_model))
    text = TextModel.load(checkpoint, describe(checkpoint), "tiny", TextSettings())
    allowed = mask_of(range(50, 54), mask_size(tiny.VOCAB_SIZE)).tobytes()
    options = [
        {"temperature": 0, "top_logprobs": 3},
        {"top_k": 30, "top_p": 0.9, "min_p": 0.01, "prompt_logprobs": True},
        {"logit_bias": FEW_TOKENS, "frequency_penalty": 0.4, "presence_penalty": 0.7},
        {"temperature": 0, "repetition_penalty": 1.4, "logit_bias": FEW_TOKENS},
        {"logit_bias": ((40, 30), (41, 60)), "stop_token_ids": frozenset([41]), "min_tokens": 7},
        {"grammar": grammar.from_regex(text, "([ab][01]-){5}"), "frequency_penalty": 0.2},
        {"token_mask": allowed, "bad_words": ((50, 51), (52, 52, 53))},
    ]
    prompts = tiny.prompts([1, 9, 20, 5, 14, 3, 7])
    vocabulary = grammar.pack_vocabulary(text)
    return [
        EngineRequest("", prompt, SamplingParams(22, seed=seed, **own), vocabulary=vocabulary)
        for seed, (prompt, own) in enumerate(zip(prompts, options, strict=True))
    ]


def answers(inline, requests):
    """Each request's tokens, with their logprobs, and all else that its client would see."""
    return [
        ([t for each in own for t in each.tokens], own[0].prompt_logprobs, own[-1].finish_reason)
        for own in inline.run(requests)
    ]


def texts(requests, expected):
    return [
        request.prompt + [token.id for token in tokens]
        for request, (tokens, _, _) in zip(requests, expected, strict=True)
    ]


@pytest.fixture(scope="module")
def expected(tiny_model, requests):
    found = answers(Inline(tiny_model, threads=1), requests)
    assert [reason for _, _, reason in found].count("stop") == 2
    return found


def speculating(monkeypatch, model, drafter, **settings):
    always_draft(monkeypatch, drafter)
    return Inline(model, **{"threads": 1, "speculative_config": FOUR_TOKENS, **settings})


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("drafter", ["ngram", *ERROR_RATES])
def test_no_drafter_changes_an_answer(
    tiny_model, requests, expected, monkeypatch, drafter, async_scheduling
):
    oracle = drafter != "ngram" and Oracle(texts(requests, expected), ERROR_RATES[drafter])
    inline = speculating(monkeypatch, tiny_model, oracle, async_scheduling=async_scheduling)
    assert answers(inline, requests) == expected
    load = inline.engine.load
    assert load.drafted_tokens > 50 and (load.accepted_tokens == 0) == (drafter == "wrong")
    assert inline.metrics.registry.get_sample_value("kvmesh_tokens_accepted_total") == (
        load.accepted_tokens
    )


@pytest.mark.parametrize("name", ["qwen3 for qwen2", pytest.param("deepseek_v3", marks=SLOW)])
def test_no_drafter_with_weights_changes_an_answer(name, requests, tmp_path_factory, monkeypatch):
    case = drafters.case(name, tmp_path_factory)
    wanted = answers(Inline(case.target, threads=1), requests)
    drafters.Spy(monkeypatch, texts(requests, wanted))
    inline = Inline(case.target, threads=1, async_scheduling=True, **case.settings())
    assert answers(inline, requests) == wanted
    assert 30 < inline.engine.load.accepted_tokens < inline.engine.load.drafted_tokens


@pytest.mark.parametrize("index", range(7))
def test_right_drafts_save_steps_under_every_option(
    tiny_model, requests, expected, monkeypatch, index
):
    inline = speculating(monkeypatch, tiny_model, Oracle(texts(requests, expected), 0))
    assert answers(inline, [requests[index]]) == [expected[index]]
    # The first step has the prompt, and under a mask the second has no draft either.
    assert len(inline.steps) <= 4 + len(expected[index][0]) // 5
    assert all(step.graph for step in inline.steps[1:])


@pytest.mark.parametrize(
    "family",
    ["qwen3_5", "gemma2", pytest.param("deepseek_v3", marks=SLOW)],
)
def test_rejected_drafts_leave_no_trace_in_the_cache_or_after_a_preemption(
    tmp_path, monkeypatch, family
):
    families.save(family, tmp_path)
    sampling = SamplingParams(40, seed=1)
    first = [EngineRequest("", prompt, sampling) for prompt in tiny.prompts([5, 18, 11])]
    plain = Inline(tmp_path, threads=1)
    wanted = answers(plain, first)
    turns = [EngineRequest("", [*text, 9], sampling) for text in texts(first, wanted)]
    wanted_next = answers(plain, turns)

    oracle = Oracle(texts(turns, wanted_next), ERROR_RATES["random"])
    settings = {"caching": True, "block_size": 2, "max_num_batched_tokens": 16}
    inline = speculating(monkeypatch, tmp_path, oracle, **settings)
    assert answers(inline, first) == wanted and answers(inline, turns) == wanted_next
    load = inline.engine.load
    assert load.cached_tokens > 100 and 20 < load.accepted_tokens < load.drafted_tokens

    crowded = speculating(monkeypatch, tmp_path, oracle, **settings, kv_blocks=36)
    assert answers(crowded, first) == wanted
    assert crowded.scheduler.preemptions and crowded.engine.load.accepted_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "deepseek_v3"])
def test_on_a_gpu_under_deterministic(tmp_path, requests, monkeypatch, family):
    families.save(family, tmp_path)
    settings = {"kernels": "gpu", "device": "cuda", "dtype": "bfloat16", "deterministic": True}
    settings |= {"async_scheduling": True, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    wanted = answers(Inline(tmp_path, **settings), requests)
    oracle = Oracle(texts(requests, wanted), ERROR_RATES["random"])
    inline = speculating(monkeypatch, tmp_path, oracle, **settings)
    assert answers(inline, requests) == wanted and inline.engine.load.accepted_tokens > 20


@SLOW
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, kernels are not interpreted")
def test_on_the_interpreted_kernels_under_deterministic(tmp_path, monkeypatch):
    from tests.kernels.tensor_cores import modelled_tensor_cores

    tiny.save_llama(tmp_path, num_hidden_layers=1)
    settings = {"kernels": "gpu", "deterministic": True, "async_scheduling": True}
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_blocks": 8}
    sampling = SamplingParams(6, seed=2)
    both = [EngineRequest("", prompt, sampling) for prompt in tiny.prompts([3, 4])]
    with modelled_tensor_cores(has_wgmma=False):
        wanted = answers(Inline(tmp_path, **settings), both)
        oracle = Oracle(texts(both, wanted), ERROR_RATES["random"])
        inline = speculating(monkeypatch, tmp_path, oracle, **settings)
        assert answers(inline, both) == wanted and inline.engine.load.accepted_tokens


@SLOW
@pytest.mark.usefixtures("forked_ranks")
def test_an_llm_on_four_ranks_speculates_by_default(tiny_model, monkeypatch):
    always_draft(monkeypatch)
    prompts = tiny.prompts([4, 30, 9, 17])
    sampling = {"max_tokens": 30, "seed": 1, "logprobs": 2, "logit_bias": dict(FEW_TOKENS)}
    found = []
    for settings in {}, {"speculation": False}:
        with kvmesh.LLM(tiny_model, device="cpu", tp=2, pp=2, threads=1, **settings) as llm:
            found.append(llm.generate(prompts, **sampling, progress=False))
            assert bool(llm._replica.engine.load.accepted_tokens) == (not settings)
    assert found[0] == found[1]


def test_the_tokens_before_a_sample_that_is_not_finite_are_sent_first():
    sequence = Sequence(0, EngineRequest("", [1], SamplingParams(9)))
    sampled = Token(5, -1.0), Token(6, -1.0), Token(0, float("nan"))
    assert _kept_samples(Chunk(sequence, 0, 3, True, True, (5, 6)), sampled) == sampled[:2]
