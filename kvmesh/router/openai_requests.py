"""Reading the bodies of the OpenAI API. Null means unset, and nothing is silently ignored."""

import re
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from kvmesh.errors import InvalidRequest, clipped
from kvmesh.text.ask import SAMPLING_FIELDS, Ask

# Accepted only at the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
    "response_format": {"type": "text"},
    "tools": [],
    "tool_choice": "none",
    "store": False,
    "skip_special_tokens": True,
}


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    model: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str = ""  # OpenAI defines it as a label with no effect on the answer

    def _ask(self, top_logprobs: int | None, max_tokens: int | None, **prompt: Any) -> Ask:
        sampling = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        return Ask(
            **prompt,
            model=self.model,
            max_tokens=max_tokens,
            sampling={**sampling, "top_logprobs": top_logprobs},
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
        )


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None

    def ask(self) -> Ask:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt):
            if len(prompt) > 1:
                raise InvalidRequest("a list of prompts is not supported; send one", "prompt")
            prompt = prompt[0]
        given = {"text" if isinstance(prompt, str) else "token_ids": prompt}
        return self._ask(self.logprobs, 16 if self.max_tokens is None else self.max_tokens, **given)


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: str
    content: str | list[_TextPart]
    name: str | None = None
    # Clients send an answer back as they got it, with these unset.
    refusal: None = None
    annotations: tuple[()] | None = None
    audio: None = None
    function_call: None = None
    tool_calls: tuple[()] | None = None

    def plain(self) -> dict[str, str]:
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": self.role, "content": content, **({"name": self.name} if self.name else {})}


class ChatBody(Body, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None

    def ask(self) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return self._ask(self.top_logprobs, limit, messages=[m.plain() for m in self.messages])


B = TypeVar("B", bound=Body)


def parse(raw: bytes, kind: type[B]) -> B:
    try:
        fields = msgspec.json.decode(raw, type=dict)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not a JSON object in valid Unicode: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields.get("tool_choice") == "auto":  # with no tools, that is "none"
        del fields["tool_choice"]
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            allowed = msgspec.json.encode(neutral).decode()
            raise InvalidRequest(f"{name} is not supported; leave it out, or send {allowed}", name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        message = clipped(str(error).replace("Object contains unknown", "unsupported"))
        named = re.search(r"`\$\.(\w+)", message) or re.search(r"field `(\w+)`", message)
        raise InvalidRequest(message, named[1] if named else None) from None
