"""Writing the replies of the OpenAI API. A whole reply and a streamed chunk share one form."""

import time
from abc import ABC, abstractmethod
from typing import Any

from kvmesh.errors import RequestError
from kvmesh.router.openai_requests import Body
from kvmesh.text.answer import Delta
from kvmesh.text.ask import Accepted
from kvmesh.text.model import TextModel

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinities; OpenAI uses this too


def error_reply(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    if error.http_status == 429:
        kind = "rate_limit_error"
    code = "model_not_found" if error.param == "model" and error.http_status == 404 else None
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


class Reply(ABC):
    _prefix: str
    _objects: tuple[str, str]  # whole, and streamed

    def __init__(self, model: TextModel, body: Body, accepted: Accepted, logprobs: bool) -> None:
        self._model = model
        self._body = body
        self._accepted = accepted
        self._prompt = accepted.request.prompt
        self._wants_logprobs = logprobs
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._tokens = self._characters = 0
        self._head = {
            "id": f"{self._prefix}-{accepted.request.id}",
            "object": self._objects[body.stream],
            "created": int(time.time()),
            "model": model.name,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        return {**self._with_choice(deltas), "usage": self._usage()}

    def chunks(self, delta: Delta) -> list[Json]:
        chunk = self._with_choice([delta])
        if not self._wants_usage:
            return [chunk]
        last = (
            [{**self._head, "choices": [], "usage": self._usage()}] if delta.finish_reason else []
        )
        return [{**chunk, "usage": None}, *last]

    def _with_choice(self, deltas: list[Delta]) -> Json:
        text = "".join(delta.text for delta in deltas)
        choice = {
            "index": 0,
            **self._content(text),
            "logprobs": self._logprobs(deltas) if self._wants_logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }
        reply = {**self._head, "choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas]
            if not self._tokens:
                self._home_of_prompt_ids(reply)["prompt_token_ids"] = self._prompt
        self._tokens += len(deltas)
        return reply

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._tokens,
            "total_tokens": len(self._prompt) + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._accepted.receipt.cached_tokens},
        }

    def _spell(self, token: int) -> str:
        """Parts of characters are escaped, so that different tokens stay different keys."""
        raw = self._model.token_bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def _home_of_prompt_ids(self, reply: Json) -> Json:
        """Where vLLM puts them."""


class CompletionReply(Reply):
    _prefix = "cmpl"
    _objects = "text_completion", "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, _, _ in deltas:
            top: Json = {}
            for id, logprob in (*token.top, (token.id, token.logprob)):
                top.setdefault(self._spell(id), max(logprob, _LOWEST_LOGPROB))
            columns["tokens"].append(self._spell(token.id))
            columns["token_logprobs"].append(max(token.logprob, _LOWEST_LOGPROB))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._characters)
            # Each character has one byte that is not a continuation.
            self._characters += sum(b >> 6 != 2 for b in self._model.text_bytes(token.id))
        return columns

    def _home_of_prompt_ids(self, reply: Json) -> Json:
        return reply["choices"][0]


class ChatReply(Reply):
    _prefix = "chatcmpl"
    _objects = "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        if not self._body.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {
            "delta": {"content": text} if self._tokens else {"role": "assistant", "content": text}
        }

    def _logprobs(self, deltas: list[Delta]) -> Json:
        content = [
            {
                **self._candidate(token.id, token.logprob),
                "top_logprobs": [self._candidate(*candidate) for candidate in token.top],
            }
            for token, _, _ in deltas
        ]
        return {"content": content, "refusal": None}

    def _candidate(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spell(token),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(self._model.token_bytes(token)),
        }

    def _home_of_prompt_ids(self, reply: Json) -> Json:
        return reply
