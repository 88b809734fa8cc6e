"""The steps that are run before serving, so that no request pays for a compile or a capture."""

from msgspec.structs import replace

from kvmesh.engine.budget import Plan
from kvmesh.engine.commands import Step
from kvmesh.engine.packing import Packer
from kvmesh.request import Request, SamplingParams
from kvmesh.scheduler.sequence import Chunk, Sequence


def warm_up_steps(plan: Plan, blocks: int) -> list[Step]:
    """A mixed step, then a decode step of each size, all in block 0.

    The largest goes first, so that the smaller graphs fit in the memory that it took.
    """
    block_size = plan.settings.block_size
    prompt = min(plan.step_tokens - 1, plan.longest_context(blocks))
    if plan.settings.device == "cpu":
        prompt = min(prompt, 2)
    mixed = [1, prompt][-plan.step_sequences :] if prompt else [1]
    batches = [mixed, *([1] * size for size in reversed(plan.graph_sizes))]
    packer = Packer(block_size)
    steps = [packer.pack(0, [_chunk(rows, block_size) for rows in batch]) for batch in batches]
    return [replace(step, fed=True) for step in steps]  # which also loads the kernels that feed


def _chunk(rows: int, block_size: int) -> Chunk:
    sequence = Sequence(0, Request("", [0] * rows, SamplingParams(1, top_logprobs=1)))
    sequence.blocks.extend([0] * -(-rows // block_size))
    return Chunk(sequence, 0, rows, samples=True)
