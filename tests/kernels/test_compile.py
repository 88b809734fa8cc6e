"""Every Triton kernel builds well for real GPUs, from the arguments of real launches."""

import functools
import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from kvmesh.kernels import gpu
from tests.kernels.builds import HARDWARE

pytestmark = pytest.mark.slow

ATTENTION = ("_attend_chunks", "_attend_pieces")
LLAMAS = "llama-3.1-8b,smollm2-135m"
# One model for each variant of a kernel. Sampling and the copies have none, so they are left out.
FAMILIES = "mixtral-8x7b,qwen3-30b-a3b,mistral-7b,bloom-7b,pythia-6.9b,opt-350m"
VARIED = (
    *ATTENTION,
    *("_norm", "_add_residual", "_activate", "_rotate_and_store"),
    *("_choose_experts", "_list_members", "_multiply_groups", "_sum_pairs"),
)
architectures = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
served = pytest.mark.parametrize("models", [LLAMAS, FAMILIES], ids=["llamas", "families"])


@functools.cache
def builds(*arguments: str) -> list[dict]:
    """In another process, because Triton chooses between interpreter and compiler on import."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.builds", *arguments],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def served_builds(architecture: str, models: str) -> list[dict]:
    return builds(architecture, models, "bfloat16", *(VARIED if models == FAMILIES else ()))


@architectures
def test_every_function_in_the_package_is_compiled(architecture):
    functions = {
        name: value.fn
        for module in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if isinstance(value, KernelInterface)
    }
    reached = [
        x["kernel"] for models in (LLAMAS, FAMILIES) for x in served_builds(architecture, models)
    ]
    for name in reached:  # grows, by the device functions that each one calls
        reached += (functions.keys() & functions[name].__code__.co_names) - set(reached)
    assert functions
    assert set(reached) == set(functions)


@architectures
@served
def test_kernels_fit_in_registers_and_shared_memory(architecture, models):
    for build in served_builds(architecture, models):
        assert build["spilled_bytes"] == 0, build
        assert build["shared_bytes"] <= HARDWARE[architecture].shared_bytes, build


@architectures
@served
def test_loads_and_stores_are_vectorised(architecture, models):
    narrow = {x["kernel"] for x in served_builds(architecture, models) if x["lone_16_bit_accesses"]}
    # These touch a few elements a thread at most.
    assert narrow <= {"_choose", "_choose_experts", "_merge_pieces"}


@served
def test_prefill_attention_uses_wgmma_on_hopper(models):
    prefills = [x for x in served_builds("sm_90", models) if x["kernel"] == "_attend_chunks"]
    assert prefills
    for build in prefills:
        # With some tilings ptxas quietly waits after every instruction, not after each product.
        assert 0 < build["wgmma_waits"] <= build["wgmma_issued"] // 2, build


def test_expert_matmuls_on_many_rows_use_wgmma_on_hopper():
    matmuls = [x for x in served_builds("sm_90", FAMILIES) if x["kernel"] == "_multiply_groups"]
    large = [x for x in matmuls if x["wgmma"]]
    assert (len(matmuls), len(large)) == (8, 4)  # two models, two matmuls, few rows and many
    for build in large:
        assert 0 < build["wgmma_waits"] <= build["wgmma_issued"] // 2, build


@pytest.mark.parametrize(
    ("architecture", "models", "dtype", "count"),
    [
        ("sm_89", "qwen3-30b-a3b,wide-heads", "float16", 8),
        ("sm_89", "qwen3-30b-a3b,wide-heads", "float32", 8),
        ("sm_90", "wide-heads", "bfloat16", 2),
    ],
)
def test_products_fit_with_little_memory_wide_heads_or_float32(architecture, models, dtype, count):
    products = builds(architecture, models, dtype, *ATTENTION, "_multiply_groups")
    assert len(products) == count
    for build in products:
        assert build["shared_bytes"] <= HARDWARE[architecture].shared_bytes, build
        assert not build["tf32"], build
