"""Blocks that return from host memory change no bit. `make gpu-check` runs the cuda cases."""

import json
import random

import pytest
import torch

from benchmarks.offline import SHAPES
from kvmesh.config import machine
from kvmesh.config.engine import EngineConfig
from kvmesh.config.offload import check_host_memory, host_blocks, host_bytes
from kvmesh.config.settings import EngineSettings
from kvmesh.core.errors import StartupError
from kvmesh.kernels import load_ops
from kvmesh.kvcache.offload import HostCache
from kvmesh.kvcache.tensors import KVCache
from kvmesh.models.families import describe_config
from kvmesh.runner.memory_budget import budget
from tests.support import diffusion, drafters, families, tiny
from tests.support.inline import Inline
from tests.support.speculation import always_draft

SMALL = {"caching": True, "threads": 1, "block_size": 4, "max_num_batched_tokens": 32}
SAMPLED = {"temperature": 0.9, "seed": 7}
SLOW = pytest.mark.slow
MODEL = describe_config(SHAPES["8b"])


def count(inline, name):
    return inline.metrics.registry.get_sample_value(f"kvmesh_{name}_total")


def make(**settings):
    return EngineConfig.make(MODEL, EngineSettings("cpu", **settings))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scattered_blocks_go_out_and_come_back_and_no_other_is_touched(device):
    ops = load_ops("reference", torch.device(device), torch.float32, 1, False)
    config = make(tp=8, pp=8, kv_cache_dtype="fp8")
    spec = config.kv_cache.held_by(config.settings.parallel.shard(MODEL, 0))
    cache = KVCache(spec, 100, ops)
    host = HostCache(cache, 90, staging_bytes=20 * spec.block_bytes)
    assert host.nbytes == spec.cache_bytes(90)
    assert all(each.is_pinned() for each in host._memory) == (device == "cuda")
    pages = cache.tensors[0].view(torch.uint8).random_()
    wanted = pages.clone()
    ops.runtime.synchronize()

    pick = random.Random(0).sample
    sources, on_host, targets = (pick(range(1, 90), 50) for _ in range(3))
    wanted[:, :, targets] = pages[:, :, sources]
    assert host.store(dict(zip(on_host, sources, strict=True)), {}) == 50 * spec.block_bytes
    host.load(dict(zip(on_host, targets, strict=True)), {})
    assert torch.equal(pages, wanted)


def check_returning(start, kv_blocks=32):
    """Three chats take turns in a cache that holds only one."""
    plain = start(caching=False, kv_blocks=64)
    tiered = start(kv_blocks=kv_blocks, kv_offloading_size=0.01, async_scheduling=True)
    chats = tiny.prompts([61, 64, 70], vocab_size=100)
    for turn in range(2):
        for chat in chats:
            before = tiered.scheduler.cached_tokens
            [answer] = tiered.generate([chat], 9, **SAMPLED)
            assert [answer] == plain.generate([chat], 9, **SAMPLED)
            assert tiered.scheduler.cached_tokens - before == turn * ((len(chat) - 6) // 4 * 4)
            chat += [token.id for token in answer] + [5, 6, 7, 8, 9]
    assert count(tiered, "prompt_tokens_loaded") > 0
    assert tiered.host_cache.nbytes <= 0.01 * machine.GIB


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype"),
    [
        ("gemma3", "auto"),
        ("deepseek_v3", "fp8"),
        ("qwen3_5", "auto"),
        pytest.param("phi3", "bfloat16", marks=SLOW),  # every layer has a window
    ],
)
def test_each_kind_of_kv_returns_with_the_same_bits(tmp_path, name, kv_cache_dtype):
    families.save(name, tmp_path)
    check_returning(lambda **own: Inline(tmp_path, kv_cache_dtype=kv_cache_dtype, **SMALL | own))


@pytest.mark.gpu
def test_blocks_return_beside_the_graphs_of_a_real_gpu(tiny_model):
    settings = SMALL | {"deterministic": True, "max_num_seqs": 2}
    check_returning(lambda **own: Inline(tiny_model, "gpu", "cuda", **settings | own))


@pytest.mark.parametrize("name", ["a draft model", "original"])
def test_a_drafter_is_as_good_after_its_kv_has_returned(
    name, tiny_model, tmp_path_factory, monkeypatch
):
    always_draft(monkeypatch)
    target = tiny_model
    settings = {"speculative_config": json.dumps({"model": str(tiny_model)})}
    if name in drafters.EAGLE3_HEADS:
        case = drafters.case(name, tmp_path_factory)
        target, settings = case.target, case.settings()
    prompts = tiny.prompts([41, 50], vocab_size=100)

    def drafts(**sizes):
        inline = Inline(target, **SMALL, **settings, **sizes)
        seen = []
        read = inline.scheduler.method._rank_drafter.read_drafts
        inline.scheduler.method._rank_drafter.read_drafts = lambda *given: (
            seen.append(read(*given)) or seen[-1]
        )
        answers = [inline.generate([each], 10, **SAMPLED) for each in (*prompts, prompts[0])]
        return (seen, answers, inline.scheduler.cached_tokens), count(
            inline, "prompt_tokens_loaded"
        )

    (wanted, _), (got, loaded) = drafts(), drafts(kv_blocks=19, kv_offloading_size=0.01)
    assert got == wanted and any(map(any, got[0])) and loaded >= 24


def test_a_block_causal_diffusion_model_offloads_and_a_bidirectional_one_is_refused(tmp_path):
    diffusion.save("sdar", tmp_path / "sdar")
    inline = Inline(tmp_path / "sdar", **SMALL, kv_blocks=14, kv_offloading_size=0.01)
    first, other = (diffusion.asking(prompt, 6) for prompt in tiny.prompts([34, 46]))
    answers = [diffusion.tokens_of(inline, [each]) for each in (first, other, first)]
    assert answers[0] == answers[2] and count(inline, "prompt_tokens_loaded") == 32

    diffusion.save("llada", tmp_path / "llada")
    with pytest.raises(StartupError, match=r"--kv-offloading-size .* bidirectional"):
        Inline(tmp_path / "llada", kv_offloading_size=1)


def test_a_prompt_whose_load_fails_is_computed_and_later_loads_work(tiny_model, caplog):
    inline = Inline(tiny_model, **SMALL, kv_blocks=14, kv_offloading_size=0.01)
    first, other = tiny.prompts([41, 49])
    wanted = inline.generate([first], 2)
    inline.generate([other], 2)

    def break_once(*_):
        del inline.host_cache._load_batch
        raise RuntimeError("out of memory")

    inline.host_cache._load_batch = break_once
    assert inline.generate([first], 2) == wanted and inline.scheduler.cached_tokens == 0
    assert count(inline, "kv_offload_failures") == 1 and "out of memory" in caplog.text
    inline.generate([other], 2)
    assert inline.generate([first], 2) == wanted and count(inline, "prompt_tokens_loaded") == 40


@pytest.mark.parametrize(("tp", "pp", "copies"), [(1, 1, 1), (2, 3, 1), (16, 1, 2)])
def test_the_size_is_that_of_all_ranks_together(tp, pp, copies):
    config = make(tp=tp, pp=pp, kv_cache_dtype="bfloat16", kv_offloading_size=3.001)
    assert host_blocks(config) == 3 * 512 // copies  # of 2 MiB; the model has 8 KV heads
    assert sum(host_bytes(config, rank) for rank in range(tp * pp)) == 3 * machine.GIB


def test_on_a_cpu_it_comes_out_of_a_ranks_memory():
    without, tiered = (budget(make(kv_offloading_size=size), 0, 64 << 30) for size in (0, 8))
    assert (tiered.working - without.working) // machine.GIB == 8
    with pytest.raises(StartupError, match="lower --kv-offloading-size"):
        budget(make(kv_offloading_size=60), 0, 64 << 30)


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(StartupError, match=r"--kv-offloading-size .*--no-enable-prefix-caching"):
        make(kv_offloading_size=1, enable_prefix_caching=False)
    with pytest.raises(StartupError, match=r"--kv-offloading-size 0\.001 .* use 0\.004 or more"):
        host_blocks(make(kv_offloading_size=0.001, kv_cache_dtype="bfloat16"))
    with pytest.raises(StartupError, match=r"--kv-offloading-size needs 1048576\.00 GiB"):
        check_host_memory(2**50)
