"""The Inference gRPC service."""

import math
import secrets
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet

from kvmesh.errors import InvalidRequest, RequestError
from kvmesh.request import Token
from kvmesh.router.generation import Event, Generator
from kvmesh.serving import errors_as_status
from kvmesh.text import limits
from kvmesh.text.ask import SAMPLING_FIELDS, Accepted, Ask, Prompt, check_request_id
from kvmesh.text.chat import Call, Chat, Message, Tool, check_counts
from kvmesh.text.form import Structure
from kvmesh.v1 import inference_pb2 as pb

_TOKENIZE_LIMIT = 1 << 18  # tokens; counting a prompt that is too long is a fair use
_CHAT_FIELDS = "tools", "tool_choice", "tool_name", "parallel_tool_calls", "chat_template_kwargs"
_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}

Context = grpc.aio.ServicerContext


class GrpcFront:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._model = generator.model

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with errors_as_status(context):
            try:
                header = str(dict(context.invocation_metadata() or ()).get("x-request-id", ""))
                own = secrets.token_hex(12)
                id = check_request_id(request.request_id or header) or own
                context.set_trailing_metadata([("x-request-id", id)])
                accepted = await self._generator.accept(
                    own, request.ByteSize(), lambda: _ask(request)
                )
            except RequestError:
                self._generator.metrics.requests.labels("refused").inc()
                raise
            async with aclosing(self._generator.generate(accepted)) as events:
                async for event in events:
                    await context.write(self._response(accepted, event, id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        limit = max(_TOKENIZE_LIMIT, self._generator.pools.max_length())

        def tokenize() -> pb.TokenizeResponse:
            given = _given(request) | ({"tool_choice": "none"} if request.messages else {})
            [ids], _ = Ask(_prompts(given)).tokenize(self._model, limit)
            return pb.TokenizeResponse(token_ids=ids)

        async with errors_as_status(context):
            return await self._generator.intake.run(request.ByteSize(), tokenize)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with errors_as_status(context):
            ids = request.token_ids
            limits.at_most(limits.MAX_PROMPT_TOKENS, len(ids), "ids", "token_ids")
            text = await self._generator.intake.run(
                request.ByteSize(), lambda: self._model.decode(list(ids))
            )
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

    def _response(self, accepted: Accepted, event: Event, id: str) -> pb.GenerateResponse:
        delta = event.delta
        response = pb.GenerateResponse(
            request_id=id,
            index=event.choice.index,
            text=delta.text,
            token_ids=[token.id for token in delta.tokens],
            finish_reason=_FINISH_REASONS[delta.finish_reason],
            reasoning=delta.reasoning,
            echo=delta.echo,
        )
        for number, arguments, name, call_id in delta.calls:
            response.tool_calls.add(index=number, id=call_id, name=name, arguments=arguments)
        if accepted.logprobs:
            response.logprobs.extend(map(self._logprobs, delta.tokens))
        if event.last:
            response.usage.prompt_tokens = accepted.prompt_tokens
            response.usage.completion_tokens = event.completion_tokens
            response.usage.cached_tokens = accepted.cached_tokens
            response.timings.CopyFrom(pb.Timings(**event.timings()))
        return response

    def _logprobs(self, token: Token) -> pb.Logprobs:
        if math.isnan(token.logprob):
            return pb.Logprobs()
        chosen, *top = (
            pb.Candidate(token_id=id, token_bytes=self._model.token_bytes(id), logprob=logprob)
            for id, logprob in ((token.id, token.logprob), *token.top)
        )
        return pb.Logprobs(chosen=chosen, top=top)


def _ask(request: pb.GenerateRequest) -> Ask:
    given, structure = _given(request), None
    limits.at_most(limits.MAX_LISTED_IDS, len(request.logit_bias), "ids", "logit_bias")
    if "structured_outputs" in given:
        structure = Structure.one_of(_given(request.structured_outputs))
    return Ask(
        _prompts(given),
        model=request.model,
        n=given.get("n", 1),
        max_tokens=given.get("max_tokens"),
        sampling={name: given.get(name) for name in SAMPLING_FIELDS},
        logprobs=given.get("logprobs"),
        logit_bias=list(request.logit_bias.items()),
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        echo=request.echo,
        structure=structure,
        cache_salt=request.cache_salt,
    )


def _given(message: Any) -> dict[str, Any]:
    """The fields that are set. One from a newer client must not be ignored."""
    if len(unknown := UnknownFieldSet(message)):
        field = f"field {unknown[0].field_number} of {message.DESCRIPTOR.name}"
        raise InvalidRequest(f"{field} is not known to this server; leave it unset")
    return {field.name: value for field, value in message.ListFields()}


def _prompts(given: dict[str, Any]) -> list[Prompt]:
    ways = [name for name in ("prompt", "messages", "token_ids", "prompts") if name in given]
    if len(ways) != 1:
        raise InvalidRequest(
            "send exactly one of prompt, messages, token_ids and prompts", "prompt"
        )
    if "messages" in given:
        return [_chat(given)]
    if stray := given.keys() & _CHAT_FIELDS:
        raise InvalidRequest(f"{min(stray)} needs messages; send a chat, or leave it unset")
    if "prompts" not in given:
        return [given[ways[0]]]
    limits.at_most(limits.MAX_CHOICES, len(given["prompts"]), "prompts", "prompts")
    return [_prompts(_given(prompt))[0] for prompt in given["prompts"]]


def _chat(given: dict[str, Any]) -> Chat:
    check_counts(given["messages"], given.get("tools", ()))
    variables = given.get("chat_template_kwargs", "{}")
    return Chat(
        list(map(_message, given["messages"])),
        list(map(_tool, given.get("tools", ()))),
        given.get("tool_choice", "auto"),
        given.get("tool_name"),
        given.get("parallel_tool_calls", True),
        limits.read_object(variables, "chat_template_kwargs"),
    )


def _message(message: pb.Message) -> Message:
    calls = [Call(call.name, call.arguments, call.id) for call in message.tool_calls]
    return Message(**{"role": "", **_given(message), "tool_calls": calls})


def _tool(tool: pb.Tool) -> Tool:
    schema = limits.read_object(tool.parameters, "tools") if tool.parameters else None
    return Tool(**{"name": "", **_given(tool), "parameters": schema})
