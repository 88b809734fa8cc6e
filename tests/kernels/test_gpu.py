"""What only the gpu back end has: grids, variants, ways of splitting work, and CUDA graphs."""

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from kvmesh.kernels.check import check_kernels
from kvmesh.kernels.gpu import GpuOps
from kvmesh.kernels.gpu.hardware import Hardware
from kvmesh.kernels.ops import Attention
from kvmesh.kernels.reference import ReferenceOps
from tests.kernels import test_attention, test_sampling
from tests.kernels.builds import HARDWARE, MODELS, launches_of_a_step, variant
from tests.kernels.inputs import activations, moved, paged, placed, sampling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LLAMA = MODELS["llama-3.1-8b"]


def pair(dtype, processors):
    ops = GpuOps(DEVICE, dtype, Hardware(processors, 99 * 1024))
    return ops, ReferenceOps(torch.device("cpu"), dtype)


@pytest.fixture
def meta():
    return GpuOps(torch.device("meta"), torch.bfloat16, HARDWARE["sm_90"])


def test_one_mixed_step_builds_every_variant_that_any_step_needs(meta):
    def variants(decodes, chunks):
        launches = launches_of_a_step(meta, LLAMA, decodes, chunks)
        return {variant(launch, GPUTarget("cuda", 90, 32)).key for launch in launches}

    warmed = variants(3, (40, 7))
    for step in [(1, ()), (0, (1,)), (16, ()), (0, (16,) * 16), (300, (4096,)), (1100, ())]:
        assert variants(*step) <= warmed, step


def test_only_the_first_axis_of_a_grid_grows_with_the_batch(meta):
    launches = launches_of_a_step(meta, LLAMA, decodes=2000, chunks=(70_000,))
    assert max(launch.grid[0] for launch in launches) > 65_535
    assert max(size for launch in launches for size in launch.grid[1:]) <= 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decodes", "processors"),
    [
        pytest.param([2500, 1], 6, id="more pieces than are merged at once"),
        pytest.param([2] * 255 + [300, 400, 5], 17, id="more sequences than are counted at once"),
    ],
)
def test_decode_attention_at_scale(decodes, processors):
    test_attention.check(*pair(torch.float16, processors), paged(decodes, [], 16), 1, 2, 16, 16)


@pytest.mark.slow
def test_prefill_attention_finds_the_tiles_of_many_chunks():
    chunks = [(3, rows) for rows in (32, 1, 64, 31, 1, 1, 33, 96, 2, 7, 32)]
    test_attention.check(*pair(torch.float16, 1), paged([9] * 3, chunks, 16), 1, 4, 16, 16)


@pytest.mark.slow
def test_sampling_bfloat16_logits():
    """Unlike attention this has no dot, so the interpreter can check the type that GPUs serve."""
    ops, judge = pair(torch.bfloat16, 6)
    logits = activations(ops, len(test_sampling.OPTIONS), 5000) * 3
    logits[::2] -= 20
    test_sampling.check(ops, judge, logits, test_sampling.OPTIONS)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="CUDA graphs need a GPU")
def test_a_graph_replays_on_other_contexts_and_sampling_options():
    ops = GpuOps(DEVICE, torch.bfloat16)
    short, long = paged([1, 1, 1], [], 16), paged([5000, 2, 700], [], 16)
    pages = ops.cache(1, long.blocks, 2, 16, 128).normal_()[0]
    head = ops.matrix(torch.randn(9000, 1024))
    q = placed(ops, activations(ops, 3, 1024))
    batch, options = moved(ops, long.batch), moved(ops, sampling([{"temperature": 0}] * 3))

    def fill(record, source):
        for name, value in vars(source).items():
            if isinstance(value, torch.Tensor):
                getattr(record, name)[: len(value)].copy_(value)

    def step():
        attended = ops.attend(q, pages, batch, Attention(0.1))
        return attended, *ops.sample(ops.linear(attended, head), options)

    fill(batch, short.batch)
    replay = ops.capture(step)
    fill(batch, long.batch)
    fill(options, sampling([{}, {"top_k": 50}, {"top_p": 0.9}]))
    torch.testing.assert_close(replay(), ops.run(step), rtol=0, atol=0)


@pytest.mark.slow
def test_the_doctors_checks_pass(ops):
    assert [name for name, passed, _ in check_kernels(ops) if not passed] == []
