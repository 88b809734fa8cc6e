"""The Inference gRPC service."""

import asyncio
from contextlib import aclosing

import grpc

from kvmesh.errors import RequestError
from kvmesh.request import Token
from kvmesh.router.generation import Generator
from kvmesh.serving import errors_as_status
from kvmesh.text.ask import SAMPLING_FIELDS, Ask
from kvmesh.text.tokenizer import Messages
from kvmesh.v1 import inference_pb2 as pb

_TOKENIZE_LIMIT = 1 << 18  # tokens; counting a prompt that is too long is a fair use
_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}

Context = grpc.aio.ServicerContext


class GrpcFront:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._model = generator.model

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with errors_as_status(context):
            try:
                accepted = await self._generator.accept(_ask(request))
            except RequestError:
                self._generator.metrics.requests.labels("refused").inc()
                raise
            count = 0
            async with aclosing(self._generator.generate(accepted)) as deltas:
                async for token, text, reason in deltas:
                    count += 1
                    response = pb.GenerateResponse(text=text, token_ids=[token.id])
                    if request.HasField("logprobs"):
                        response.logprobs.append(self._logprobs(token))
                    if reason:
                        response.finish_reason = _FINISH_REASONS[reason]
                        response.usage.prompt_tokens = len(accepted.request.prompt)
                        response.usage.completion_tokens = count
                        response.usage.cached_tokens = accepted.receipt.cached_tokens
                    await context.write(response)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with errors_as_status(context):
            ask = Ask(request.prompt if request.HasField("prompt") else None, _messages(request))
            limit = max(_TOKENIZE_LIMIT, self._generator.pools.max_length())
            ids = await asyncio.to_thread(ask.tokenize, self._model, limit)
            return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with errors_as_status(context):
            text = await asyncio.to_thread(self._model.decode, list(request.token_ids))
            return pb.DetokenizeResponse(text=text)

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        model = self._model
        return pb.GetModelResponse(
            name=model.name,
            vocab_size=model.vocab_size,
            max_model_len=self._generator.pools.max_length(),
            eos_token_ids=sorted(model.eos_token_ids),
            has_tokenizer=model.tokenizer is not None,
            has_chat_template=model.tokenizer is not None and model.tokenizer.has_chat_template,
        )

    def _logprobs(self, token: Token) -> pb.Logprobs:
        chosen, *top = (
            pb.Candidate(token_id=id, token_bytes=self._model.token_bytes(id), logprob=logprob)
            for id, logprob in ((token.id, token.logprob), *token.top)
        )
        return pb.Logprobs(chosen=chosen, top=top)


def _messages(request: pb.GenerateRequest | pb.TokenizeRequest) -> Messages | None:
    return [{"role": m.role, "content": m.content} for m in request.messages] or None


def _ask(request: pb.GenerateRequest) -> Ask:
    given = {field.name: value for field, value in request.ListFields()}
    sampling = {name: given.get(name) for name in SAMPLING_FIELDS}
    return Ask(
        text=given.get("prompt"),
        messages=_messages(request),
        token_ids=list(request.token_ids) or None,
        model=request.model,
        max_tokens=given.get("max_tokens"),
        sampling={**sampling, "top_logprobs": request.logprobs},
        stop=tuple(request.stop),
        stop_token_ids=tuple(request.stop_token_ids),
        ignore_eos=request.ignore_eos,
        cache_salt=request.cache_salt,
    )
