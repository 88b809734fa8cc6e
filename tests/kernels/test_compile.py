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
served = pytest.mark.parametrize(
    ("architecture", "model"),
    [(a, m) for a in ("sm_80", "sm_90") for m in ("llama-3.1-8b", "smollm2-135m")],
)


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


@served
def test_every_function_in_the_package_is_compiled(architecture, model):
    functions = {
        name: value.fn
        for module in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if isinstance(value, KernelInterface)
    }
    reached = [build["kernel"] for build in builds(architecture, model, "bfloat16")]
    for name in reached:  # grows, by the device functions that each one calls
        reached += (functions.keys() & functions[name].__code__.co_names) - set(reached)
    assert functions
    assert set(reached) == set(functions)


@served
def test_kernels_fit_in_registers_and_shared_memory(architecture, model):
    for build in builds(architecture, model, "bfloat16"):
        assert build["spilled_bytes"] == 0, build
        assert build["shared_bytes"] <= HARDWARE[architecture].shared_bytes, build


@served
def test_loads_and_stores_are_vectorised(architecture, model):
    narrow = {
        x["kernel"] for x in builds(architecture, model, "bfloat16") if x["lone_16_bit_accesses"]
    }
    assert narrow <= {"_choose", "_merge_pieces"}  # these touch one element a thread at most


@pytest.mark.parametrize("model", ["llama-3.1-8b", "smollm2-135m"])
def test_prefill_attention_uses_wgmma_on_hopper(model):
    (build,) = (x for x in builds("sm_90", model, "bfloat16") if x["kernel"] == "_attend_chunks")
    assert build["wgmma"]
    # With some tilings ptxas quietly waits after every instruction, not after each product.
    assert 0 < build["wgmma_waits"] <= build["wgmma_issued"] // 2


@pytest.mark.parametrize(
    ("architecture", "model", "dtype"),
    [
        ("sm_89", "llama-3.1-8b", "bfloat16"),
        ("sm_89", "llama-3.1-8b", "float32"),
        ("sm_89", "wide-heads", "float16"),
        ("sm_89", "wide-heads", "float32"),
        ("sm_90", "wide-heads", "bfloat16"),
    ],
)
def test_attention_fits_with_little_memory_wide_heads_or_float32(architecture, model, dtype):
    attention = builds(architecture, model, dtype, *ATTENTION)
    assert len(attention) == len(ATTENTION)
    for build in attention:
        assert build["shared_bytes"] <= HARDWARE[architecture].shared_bytes, build
        assert not build["tf32"], build
