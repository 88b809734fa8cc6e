"""Placing an accepted request on workers, and receiving its tokens."""

from collections.abc import AsyncGenerator, Iterator

from kvmesh.errors import Unavailable, from_grpc_code
from kvmesh.request import FinishReason, Request, SamplingParams, Token
from kvmesh.router.placement import place
from kvmesh.router.pools import Pools
from kvmesh.v1 import inference_pb2, worker_pb2

_FINISH_REASONS: dict[int, FinishReason] = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
}

Sampled = tuple[Token, FinishReason | None]


async def dispatch(
    pools: Pools, request: Request, sampling: SamplingParams, remote_min_tokens: int
) -> AsyncGenerator[Sampled, None]:
    placement = place(
        pools.candidates(), len(request.prompt), sampling.max_tokens, remote_min_tokens
    )
    if placement is None:
        raise Unavailable("no ready decode worker has room for this request; retry")
    decode, prefill = pools.workers[placement.decode], pools.workers.get(placement.prefill)
    start = worker_pb2.Start(
        request_id=request.id,
        prompt=request.prompt,
        cache_salt=request.cache_salt,
        prefill_address=placement.prefill,
        **vars(sampling),
    )
    number, outputs = decode.start(start)
    if prefill:
        prefill.prefills.add(request.id)
    try:
        while True:
            output = await outputs.get()  # if the worker falls silent, this is an error
            if prefill:
                prefill.prefills.discard(request.id)
            if output.error:
                raise from_grpc_code(output.error_code, output.error)
            for sampled in _unpack(output):
                yield sampled
    finally:
        decode.cancel(number)
        if prefill:
            prefill.prefills.discard(request.id)


def _unpack(output: worker_pb2.Output) -> Iterator[Sampled]:
    count = len(output.token_ids)
    tops = tuple(zip(output.top_ids, output.top_logprobs, strict=True))
    width = len(tops) // count
    for i, token in enumerate(output.token_ids):
        reason = _FINISH_REASONS.get(output.finish_reason) if i == count - 1 else None
        yield Token(token, output.logprobs[i], tops[i * width : (i + 1) * width]), reason
