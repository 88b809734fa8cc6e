"""Placing an accepted request on workers, and receiving its tokens."""

import itertools
from collections.abc import AsyncGenerator, Iterator

import msgspec

from kvmesh.blocks import block_names, root_name
from kvmesh.errors import Unavailable, from_grpc_code
from kvmesh.request import FinishReason, Receipt, Request, SamplingParams, Token
from kvmesh.router.placement import Candidate, Demand, place
from kvmesh.router.pools import Pools
from kvmesh.settings import RouterSettings
from kvmesh.v1 import inference_pb2, worker_pb2

_FINISH_REASONS: dict[int, FinishReason] = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
}

Sampled = tuple[Token, FinishReason | None]


class Dispatcher:
    def __init__(self, pools: Pools, settings: RouterSettings) -> None:
        self._pools = pools
        self._settings = settings
        self._turns = itertools.count()

    async def run(
        self, request: Request, sampling: SamplingParams, receipt: Receipt
    ) -> AsyncGenerator[Sampled, None]:
        pools = self._pools
        demand = Demand(len(request.prompt), sampling.max_tokens, self.cached_tokens(request))
        placement = place(
            self._candidates(demand), demand, self._settings.remote_prefill_min_tokens
        )
        if placement is None:
            raise Unavailable("no ready decode worker has room for this request; retry")
        decode = pools.workers[placement.decode]
        computing = pools.workers.get(placement.prefill, decode)
        start = worker_pb2.Start(
            request_id=request.id,
            prompt=request.prompt,
            cache_salt=request.cache_salt,
            prefill_address=placement.prefill,
            sampling=msgspec.msgpack.encode(sampling),
        )
        number, outputs = decode.start(start, request.vocabulary)
        computing.expect_prompt(
            request.id, demand.prompt_length - demand.cached.get(computing.address, 0)
        )
        for worker in {decode, computing}:
            pools.note_placement(worker)
        try:
            while True:
                output = await outputs.get()  # if the worker falls silent, this is an error
                computing.forget_prompt(request.id)
                if output.error:
                    raise from_grpc_code(output.error_code, output.error)
                receipt.cached_tokens = output.cached_tokens
                if scores := output.prompt_logprobs:
                    receipt.prompt_logprobs = msgspec.msgpack.decode(scores, type=tuple[Token, ...])
                for sampled in _unpack(output):
                    yield sampled
        finally:
            decode.cancel(number)
            computing.forget_prompt(request.id)

    def cached_tokens(self, request: Request) -> dict[str, int]:
        """By worker's address."""
        root, cached = root_name(self._pools.digest, request.cache_salt), {}
        for size in self._pools.block_sizes():
            cached.update(self._pools.index.match(block_names(root, request.prompt, size), size))
        return cached

    def _candidates(self, demand: Demand) -> list[Candidate]:
        workers = self._pools.candidates()
        if self._settings.placement != "round-robin":
            return workers
        length = demand.prompt_length + demand.max_tokens
        decodes = [w for w in workers if w.role == "decode" and w.max_length >= length]
        turn = next(self._turns) % max(len(decodes), 1)
        return decodes[turn : turn + 1] + [worker for worker in workers if worker.role == "prefill"]


def _unpack(output: worker_pb2.Output) -> Iterator[Sampled]:
    count = len(output.token_ids)
    tops = tuple(zip(output.top_ids, output.top_logprobs, strict=True))
    width = len(tops) // count
    for i, token in enumerate(output.token_ids):
        reason = _FINISH_REASONS.get(output.finish_reason) if i == count - 1 else None
        yield Token(token, output.logprobs[i], tops[i * width : (i + 1) * width]), reason
