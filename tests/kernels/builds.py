"""Compile what `GpuOps` launches for a GPU that need not be here, and report on each build.

    python -m tests.kernels.builds sm_90 llama-3.1-8b bfloat16

prints a line of JSON for each. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from kvmesh.kernels.gpu import GpuOps
from kvmesh.kernels.gpu.hardware import Hardware
from tests.kernels.inputs import ints, paged, sampling
from tests.kernels.launches import Launch, recorded_launches


class Model(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    size: int
    vocabulary: int


MODELS = {
    "llama-3.1-8b": Model(4096, 14336, 32, 8, 128, 128_256),
    "smollm2-135m": Model(576, 1536, 9, 3, 64, 49_152),
    "wide-heads": Model(3584, 14336, 16, 8, 256, 256_000),
}
# An A100, an L40S and an H100.
HARDWARE = {
    "sm_80": Hardware(108, 163 * 1024),
    "sm_89": Hardware(142, 99 * 1024),
    "sm_90": Hardware(132, 227 * 1024),
}


def launches_of_a_step(
    ops: GpuOps, model: Model, decodes: int = 3, chunks: tuple[int, ...] = (40, 7)
) -> list[Launch]:
    """Call every op on the meta device. Indices are on the CPU, where they have an alignment."""
    batch = paged([20] * decodes, [(5, rows) for rows in chunks], 16).batch
    sequences = len(batch.lengths)

    def matrix(rows: int, columns: int) -> Any:
        return ops.matrix(ops.empty(rows, columns))

    table, gains = matrix(model.vocabulary, model.hidden), ops.empty(model.hidden)
    cache = ops.cache(32, 20_000, model.kv_heads, 16, model.size)
    angles = ops.empty(8192, model.size).float()
    with recorded_launches() as launches:
        x, residual = ops.norm(ops.embed(table, batch.tokens, 0), None, gains, 1e-5)
        qkv = ops.linear(x, matrix((model.heads + 2 * model.kv_heads) * model.size, model.hidden))
        ops.attend(ops.rotate_and_store(qkv, angles, cache[1], batch), cache[1], batch, 0.1)
        x, residual = ops.norm(x, residual, gains, 1e-5)
        ops.gate(ops.linear(x, matrix(2 * model.inner, model.hidden)))
        logits = ops.linear(ops.take(x, batch.starts[:-1]), table)
        ops.sample(logits, sampling([{}] * sequences))
        part = cache[sequences % 2 : 2, :, :, sequences % model.kv_heads :]
        slots = ints(range(len(x) + decodes))[decodes:]
        packed = ops.empty(len(part), 2, len(slots), part.shape[3], model.size)
        ops.gather(part, slots, packed)
        ops.scatter(part, slots, packed)
    return launches


class Variant(NamedTuple):
    """What Triton makes of a launch. Two launches with equal keys share a build."""

    key: str
    source: Any
    options: dict[str, Any]


def variant(launch: Launch, target: GPUTarget) -> Variant:
    """Go through the steps of `JITFunction.run`, so that types and hints are a real launch's."""
    kernel, backend = launch.kernel, make_backend(target)
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, given = bind(*launch.args, **launch.kwargs)
    options, *described = kernel._pack_args(backend, launch.kwargs, bound, specialization, given)
    key = f"{kernel.__name__} {specialization} {given}"
    return Variant(key, ASTSource(kernel, *described), vars(options))


def cuobjdump(cubin: bytes, option: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # It looks for nvdisasm, its neighbour in the wheel, on the path.
        environment = {"PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, file.name], env=environment, text=True)


def report(compiled: Any) -> dict[str, Any]:
    ptx, cubin = compiled.asm["ptx"], compiled.asm["cubin"]
    usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", cuobjdump(cubin, "-res-usage")))
    has_wgmma = "wgmma.mma_async" in ptx
    sass = cuobjdump(cubin, "-sass") if has_wgmma else ""
    return {
        "kernel": compiled.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "wgmma": has_wgmma,
        "wgmma_issued": sass.count("HGMMA"),
        "wgmma_waits": sass.count("WARPGROUP.DEPBAR"),
        "tf32": ".tf32" in ptx,
        "lone_16_bit_accesses": len(re.findall(r"(?:ld|st)\.global(?:\.nc)?\.[bu]16", ptx)),
    }


def main(architecture: str, model: str, dtype: str, *only: str) -> None:
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    ops = GpuOps(torch.device("meta"), getattr(torch, dtype), HARDWARE[architecture])
    launches = launches_of_a_step(ops, MODELS[model])
    variants = [variant(x, target) for x in launches if not only or x.kernel.__name__ in only]
    for _, source, options in {x.key: x for x in variants}.values():
        print(json.dumps(report(triton.compile(source, target, options))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
