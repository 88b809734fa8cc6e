"""What a caller asks for, and the checks that turn it into a request for a worker."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from kvmesh.errors import InvalidRequest, UnknownModel, clipped
from kvmesh.request import Receipt, Request, SamplingParams
from kvmesh.text.model import TextModel
from kvmesh.text.tokenizer import Messages

MAX_STOPS, MAX_STOP_LENGTH, MAX_SALT_LENGTH = 64, 1024, 1024
SAMPLING_FIELDS = "temperature", "top_k", "top_p", "min_p", "seed"


@dataclass(frozen=True)
class Accepted:
    request: Request
    sampling: SamplingParams
    stop: tuple[str, ...]
    receipt: Receipt = field(default_factory=Receipt)


@dataclass(frozen=True)
class Ask:
    """Exactly one of the first three fields must be set."""

    text: str | None = None
    messages: Messages | None = None
    token_ids: list[int] | None = None
    model: str = ""
    max_tokens: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # of SamplingParams; None is unset
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    cache_salt: str = ""

    def tokenize(self, model: TextModel, limit: int) -> list[int]:
        if sum(given is not None for given in (self.text, self.messages, self.token_ids)) != 1:
            raise InvalidRequest("send exactly one of a prompt, messages and token ids", "prompt")
        if self.token_ids is not None:
            return self.token_ids
        tokenizer = model.needs_tokenizer("text")
        if self.text is not None:
            return tokenizer.encode(self.text, limit=limit)
        return tokenizer.encode_chat(_checked(self.messages or []), limit)

    def accept(self, model: TextModel, max_length: int) -> Accepted:
        """Check everything, so that a bad request never reaches a worker."""
        if self.model not in ("", model.name):
            raise UnknownModel(f"the model is {model.name!r}, not {clipped(self.model)!r}", "model")
        if self.stop:
            model.needs_tokenizer("stop strings")
        if len(self.stop) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in self.stop):
            rule = f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
            raise InvalidRequest(f"stop takes {rule}", "stop")
        if len(self.cache_salt) > MAX_SALT_LENGTH:
            rule = f"at most {MAX_SALT_LENGTH} characters"
            raise InvalidRequest(f"cache_salt takes {rule}", "cache_salt")
        given = {name: value for name, value in self.sampling.items() if value is not None}
        eos = frozenset() if self.ignore_eos else model.eos_token_ids
        sampling = SamplingParams(
            1 if self.max_tokens is None else self.max_tokens,
            stop_token_ids=eos.union(self.stop_token_ids),
            **{"seed": secrets.randbits(63), **given},
        )
        prompt = self.tokenize(model, max_length)
        if self.max_tokens is None:
            sampling = replace(sampling, max_tokens=max(1, max_length - len(prompt)))
        request = Request(secrets.token_hex(12), prompt, sampling, self.cache_salt)
        request.check(model.vocab_size, max_length)
        return Accepted(request, sampling, self.stop)


def _checked(messages: Messages) -> Messages:
    if not messages:
        raise InvalidRequest("messages is empty; send at least one", "messages")
    for message in messages:
        if message["role"] not in ("system", "developer", "user", "assistant"):
            role = clipped(message["role"])
            raise InvalidRequest(
                f"role {role!r} is not supported; use system, user or assistant", "messages"
            )
    # OpenAI's newer name for the system role is unknown to chat templates.
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
