"""Measuring a profile from outside a running mesh, so that its Python's time is in it too."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from statistics import mean, median

from kvmesh.engine.budget import Plan
from kvmesh.errors import Failure, StartupError
from kvmesh.planning.generator import Generator
from kvmesh.planning.hardware import Delays
from kvmesh.planning.profile import Profile, dimensions, interpolate
from kvmesh.planning.roofline import GPUS, Roofline
from kvmesh.planning.scores import Outcome
from kvmesh.planning.trace import Arrival

_REPEATS = 3
_STEPS = 12  # that are timed in each batch
_STREAMS = 4  # beside which attention and crowding are timed


def measure_steps(generator: Generator, model: str, plan: Plan, blocks: int) -> Profile:
    """On one colocated replica that takes whole chunks beside live streams."""
    size, on_gpu = plan.settings.block_size, plan.settings.device == "cuda"
    room = min(plan.longest_context(blocks), blocks * size // (_STREAMS + 1)) - 4 * _STEPS
    longest = min(room, 2 * plan.step_tokens)
    if longest < 64 or plan.step_sequences < _STREAMS:
        raise StartupError("these limits leave too little to measure; raise or drop them")
    batches = _doublings(min(plan.step_sequences, blocks * size // 128, 256 if on_gpu else 64))
    singles = {batch: _gap(generator, batch, 1) for batch in batches}
    context = max(0, _gap(generator, _STREAMS, longest) - singles[_STREAMS]) / _STREAMS / longest
    first = {
        rows: _ttft(generator, rows) for rows in _doublings(min(plan.step_tokens, longest // 2))
    }
    request = max(0, first[1] - singles[1])
    # A second chunk does what the first did, and attends to it as well.
    chunk = max(first)
    chunks = -(-2 * chunk // plan.step_tokens)
    alone = 2 * first[chunk] - request - (2 - chunks) * singles[1]
    pair = max(0, _ttft(generator, 2 * chunk) - alone) / chunk**2
    pair = min(pair, first[chunk] / chunk**2)  # however noisy, attention is not over half
    return Profile(
        model=model,
        dimensions=dimensions(plan.shape),
        settings=plan.settings,
        step_tokens=plan.step_tokens,
        kv_blocks=blocks,
        singles=[(n, max(t / 2, t - n * _STEPS * context)) for n, t in singles.items()],
        prompts=[
            (n, max(singles[1] / 2, t - request - pair * n * n / 2)) for n, t in first.items()
        ],
        context_seconds=context,
        pair_seconds=pair,
        delays=replace(Roofline(GPUS["h100"]).delays, request=request),
        link_measured=False,
    )


def measure_handoff(generator: Generator, profile: Profile, rate: Callable[[], float]) -> Profile:
    """On one prefill and one decode replica that always hand off. `rate` reads their link's."""
    single, request = interpolate(profile.singles, 1), profile.delays.request
    short, long = 16, profile.prompts[-2][0]
    handoff = _ttft(generator, short + 1) - request - interpolate(profile.prompts, short) - single
    prompt_alone, gap_alone = _ttft(generator, long), _gap(generator, _STREAMS, 1)
    steps = min(int(1.5 * prompt_alone / gap_alone) + 2 * _STEPS, profile.prompts[-1][0])
    prompts, gaps = [], []
    for _ in range(_REPEATS):
        load = [Arrival(0, 1, steps)] * _STREAMS + [Arrival(request + 4 * gap_alone, long, 1)]
        *streams, prompt = _run(generator, load)
        prompts.append(prompt.ttft_ms / 1000)
        during = [
            b - a for a, b in pairwise(streams[0].times) if prompt.due < b and a < prompt.ended
        ]
        gaps.append(mean(during or [gap_alone]))
    crowding = max(1, median(gaps) / gap_alone), max(1, median(prompts) / prompt_alone)
    delays = Delays(request, max(0, handoff), rate(), crowding)
    return replace(profile, delays=delays, link_measured=True)


def _doublings(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _run(
    generator: Generator, load: list[Arrival], concurrency: int | None = None
) -> list[Outcome]:
    outcomes = generator.run(load, concurrency)
    for outcome in outcomes:
        if outcome.error:
            raise Failure(f"a request of the profile failed: {outcome.error}")
    return outcomes


def _ttft(generator: Generator, length: int) -> float:
    repeats = _REPEATS if length > 128 else 2 * _REPEATS + 1
    return median(o.ttft_ms for o in _run(generator, [Arrival(0, length, 1)] * repeats, 1)) / 1000


def _gap(generator: Generator, batch: int, length: int) -> float:
    """A step's time, from when all the streams have begun until one has ended."""
    for steps in 2 * _STEPS, 4 * _STEPS:
        outcomes = _run(generator, [Arrival(0, length, steps)] * batch)
        begun, ended = max(o.times[1] for o in outcomes), min(o.times[-1] for o in outcomes)
        gaps = [b - a for o in outcomes for a, b in pairwise(o.times) if begun <= a and b <= ended]
        if len(gaps) >= batch * _STEPS // 2:
            return median(gaps)
    raise Failure(f"{batch} streams did not run together; profile on a quiet machine")
