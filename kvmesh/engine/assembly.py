"""Rank 0's engine, for the kind of model that a plan serves."""

from kvmesh.blocks import cache_digest
from kvmesh.engine.budget import Plan
from kvmesh.engine.diffusion.loop import DiffusionEngine
from kvmesh.engine.loop import Engine, Ranks
from kvmesh.engine.packing import Packer
from kvmesh.metrics import WorkerMetrics
from kvmesh.scheduler.scheduler import Limits, Scheduler


def limits_of(plan: Plan, blocks: int) -> Limits:
    settings, shape = plan.settings, plan.shape
    caches = not (settings.no_enable_prefix_caching or shape.bidirectional)
    return Limits(
        blocks,
        settings.block_size,
        settings.max_num_seqs,
        plan.step_tokens,
        settings.pp,
        settings.micro_batch_size,
        look_ahead=settings.device == "cuda" and settings.pp == 1 and not shape.diffusion,
        live_prompt_tokens=plan.live_prompt_tokens,
        model_digest=cache_digest(shape.digest(), shape.causal_block) if caches else "",
    )


def assemble(plan: Plan, limits: Limits, ranks: Ranks, metrics: WorkerMetrics) -> Engine:
    if diffusion := plan.shape.diffusion:
        return DiffusionEngine(plan, diffusion, limits, ranks, metrics)
    return Engine(Scheduler(limits), Packer(limits.block_size, plan.graph_sizes), ranks, metrics)
