"""Graphs for steps that hold prompt tokens, and async scheduling, mostly on simulated GPUs."""

from array import array
from collections import deque

import pytest
import torch

from kvmesh.config.checkpoint import Checkpoint
from kvmesh.config.settings import TextSettings
from kvmesh.core.request import EngineRequest
from kvmesh.core.sampling_params import SamplingParams
from kvmesh.engine.loop import Engine
from kvmesh.engine.sequence import Chunk, Sequence
from kvmesh.frontend.structured import grammar
from kvmesh.frontend.text_model import TextModel
from kvmesh.models.families import describe
from kvmesh.runner.input_builder import InputBuilder
from kvmesh.runner.model_runner import ModelRunner
from tests.support import families, tiny
from tests.support.gpu import simulated_gpus
from tests.support.gpu.replicas import Worker
from tests.support.inline import Inline

slow = pytest.mark.slow


@pytest.fixture
def steps(monkeypatch):
    """Every step that a rank begins, warm-ups included."""
    begun = []
    begin = ModelRunner.begin

    def noted(runner, step, on_kv):
        begun.append(step)
        begin(runner, step, on_kv)

    monkeypatch.setattr(ModelRunner, "begin", noted)
    return begun


@pytest.fixture
def late_reports(monkeypatch):
    """The engine hears of a step's end only when it can launch no other, as from a busy GPU."""
    held = deque()
    report = Engine.report
    step = Engine.step

    def patient_step(engine, publish, idle_seconds=None):
        launched = engine._step_number
        step(engine, publish, 0.002)
        if held and engine._step_number == launched:
            report(engine, held.popleft())

    monkeypatch.setattr(Engine, "report", lambda engine, message: held.append(message))
    monkeypatch.setattr(Engine, "step", patient_step)


def greedy(lengths, count):
    sampling = SamplingParams(count, temperature=0)
    return [EngineRequest("", prompt, sampling) for prompt in tiny.prompts(lengths)]


def check(judge, requests, answers):
    for request, tokens in zip(requests, answers, strict=True):
        ids = [token.id for token in tokens]
        judge.check(request.prompt, ids, [t.logprob for t in tokens], request.sampling.max_tokens)


def captures(*workers):
    return [gpu.counts["captures"] for worker in workers for gpu in worker.ready().gpus]


@slow
def test_on_both_pools_every_step_replays_a_graph(tmp_path, steps):
    judge = families.save("qwen3_5", tmp_path)
    handed_off = greedy([2, 45], 2)
    local = greedy([1, 7, 38], 3)
    with simulated_gpus() as machine:
        prefill = Worker(machine, tmp_path, links=1).ready()
        decode = Worker(machine, tmp_path, links=1)
        warm = captures(prefill, decode)
        check(judge, handed_off, decode.answer(handed_off, prefill))
        check(judge, local, decode.answer(local))
        assert not decode.hand_off_errors and captures(prefill, decode) == warm
    assert all(step.graph for step in steps) and any(step.exports for step in steps)


def test_a_layers_kv_can_leave_before_the_graph_has_run_the_next_layer(tiny_model):
    """Also once the next step has been launched, which records the graph's events again."""
    with simulated_gpus() as machine:
        worker = Worker(machine, tiny_model, links=1).ready()
        runner = worker.replica._rank._runner
        runtime = runner.ops.runtime
        config = worker.replica.engine._scheduler.config
        sequence = Sequence(0, EngineRequest("", tiny.prompts([20])[0], None), transfer=True)
        sequence.block_tables = [array("i", [1, 2])]
        builder = InputBuilder(worker.replica.engine._method, config.block_size)
        [pages] = runner.cache.tensors
        pages.fill_(torch.nan)
        written = []
        for start, end in (0, 16), (16, 20):
            step = builder.build(1, [Chunk(sequence, start, end, samples=False)])
            runner.launch(step, lambda layer: written.append(runtime.record()))
        # This device runs only what some wait needs.
        for layer, event in enumerate(written[: len(pages)]):
            event.synchronize()
            is_written = pages.real_values[:, :, 1].isfinite().flatten(1).all(1)
            assert is_written.tolist() == [each <= layer for each in range(len(pages))]
        assert len(written) == 2 * len(pages)


@pytest.fixture(scope="module")
def every_option(tiny_model):
    """Requests with each kind of logits processor, and their tokens on a CPU."""
    checkpoint = Checkpoint.open(str(tiny_model))
    text = TextModel.load(checkpoint, describe(checkpoint), "tiny", TextSettings())
    alternating = grammar.from_regex(text, "([a-f][0-9]){12}")
    options = [
        {"grammar": alternating, "frequency_penalty": 2},
        {"temperature": 0, "repetition_penalty": 3, "top_logprobs": 2},
        {"prompt_logprobs": True},
        {},
    ]
    vocabulary = grammar.pack_vocabulary(text)
    requests = [
        EngineRequest("", prompt, SamplingParams(6, seed=1, **each), vocabulary=vocabulary)
        for prompt, each in zip(tiny.prompts([1, 3, 12, 40]), options, strict=True)
    ]
    runs = Inline(tiny_model).run(requests)
    return requests, [[token.id for output in run for token in output.tokens] for run in runs]


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (None, {"pp": 2}),
        pytest.param(1, {"pp": 3}, marks=slow),
        pytest.param(2, {"pp": 2, "tp": 2, "deterministic": True}, marks=slow),
        pytest.param(3, {"pp": 2, "enforce_eager": True}, marks=slow),
    ],
    ids=str,
)
def test_async_scheduling_in_a_pipeline_gives_the_same_tokens(
    tiny_model, every_option, steps, late_reports, monkeypatch, seed, settings
):
    monkeypatch.setattr("kvmesh.engine.grammar_matchers._SLOW_SECONDS", 600)
    requests, expected = every_option
    with simulated_gpus(seed) as machine:
        worker = Worker(machine, tiny_model, **settings)
        warm = captures(worker)
        steps.clear()
        answers = worker.answer(requests) + worker.answer(requests[:1])
        assert captures(worker) == warm
    assert [[token.id for token in tokens] for tokens in answers] == [*expected, expected[0]]
    assert all(warm) != settings.get("enforce_eager", False)
    assert any(step.awaits_masks for step in steps)
    assert {1, settings["pp"]} <= {step.steps_back for step in steps if step.has_placeholders}


def test_a_cpu_replays_its_steps_for_other_prompts_of_the_same_shapes(
    tiny_model, tiny_judge, monkeypatch
):
    inline = Inline(tiny_model, max_num_batched_tokens=16, max_local_prefill_tokens=16)
    inline.check(tiny_judge, tiny.prompts([5, 40, 9]), 6)
    monkeypatch.setattr(inline.ops, "capture", lambda step: pytest.fail("a step was recorded"))
    inline.check(tiny_judge, tiny.prompts([5, 40, 9], seed=1), 6)
