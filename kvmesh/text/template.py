"""A model's chat template, and what it can be seen to do with tools."""

import inspect
import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from kvmesh.errors import InvalidRequest, clipped, first_line
from kvmesh.text import limits
from kvmesh.text.chat import Call, Chat, Json, Message, Tool
from kvmesh.text.turn import CALL, CALL_END, THINK_END, CallFormat

# Besides the parameters of `apply_chat_template`, a caller's variables cannot replace these.
_RESERVED = {"self", "messages", "conversations", "compiled_template", "custom_tools"}
_RESERVED |= {"dict", "namespace", "range", "raise_exception", "strftime_now"}
_CALL_FORMATS: dict[CallFormat, str] = {
    "hermes": CALL + r'\s*\{\s*"(name|arguments)"',
    "llama3_json": r'\{"name": [^,]+, "parameters":',
}
_TOOL_GUIDE = (
    "You can call these tools:\n{tools}\n\nTo call one, answer with\n"
    f'{CALL}\n{{{{"name": "its name", "arguments": {{{{...}}}}}}}}\n{CALL_END}\n\n'
)


class ChatTemplate:
    """transformers renders it, in Jinja's immutable sandbox. Safe to use from several threads."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        given = pretrained.chat_template or ""
        source = "\n".join(given.values()) if isinstance(given, dict) else given
        self.words = frozenset(re.findall(r"\w+", source))
        self.marks_reasoning = THINK_END in source
        own = inspect.signature(pretrained.apply_chat_template).parameters.keys()
        self._reserved = (_RESERVED | own | pretrained.special_tokens_map.keys()) - {"documents"}
        offer, one_call, two_calls = map(self._probe, range(3))
        self.shows_tools = "described_tool" in offer
        self._shows_calls = "given_argument" in one_call and "returned_result" in one_call
        self._shows_two_calls = two_calls.count("given_argument") == 2
        seen = [name for name, form in _CALL_FORMATS.items() if re.search(form, offer + one_call)]
        # None: the model was taught a way to call tools that is not known here.
        self.call_format: CallFormat | None = next(iter(seen), None)
        if not self.shows_tools:
            self.call_format = "hermes"

    def render(self, chat: Chat) -> str:
        if not self._pretrained.chat_template:
            raise InvalidRequest("the model has no chat template; send a prompt", "messages")
        if taken := self._reserved.intersection(chat.variables):
            message = f"chat_template_kwargs cannot set {clipped(min(taken))}; leave it out"
            raise InvalidRequest(message, "chat_template_kwargs")
        messages = self._history([message.for_template() for message in chat.messages])
        tools = [tool.for_template() for tool in chat.tools]
        if tools and not self.shows_tools:  # every template shows the first message
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            messages[0]["content"] = _TOOL_GUIDE.format(tools=listed) + messages[0]["content"]
        variables = {name: value for name, value in chat.variables.items() if name in self.words}
        try:
            with _deadline(limits.TEMPLATE_SECONDS):
                return self._apply(messages, tools if self.shows_tools else [], **variables)
        except Exception as error:
            message = f"the chat template refused the messages: {first_line(error)}"
            raise InvalidRequest(message, "messages") from None

    def _apply(self, messages: list[Json], tools: list[Json], /, **variables: Any) -> str:
        return self._pretrained.apply_chat_template(
            messages, tools=tools or None, tokenize=False, add_generation_prompt=True, **variables
        )

    def _probe(self, calls: int) -> str:
        messages = [Message("user", "Hi")]
        if calls:
            call = Call("probe", '{"x": "given_argument"}', "call00001")
            messages.append(Message("assistant", tool_calls=[call] * calls))
            messages += [Message("tool", "returned_result", "probe", tool_call_id=call.id)] * calls
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        tool = Tool("probe", "described_tool", schema)
        try:
            with _deadline(limits.TEMPLATE_SECONDS):
                return self._apply([m.for_template() for m in messages], [tool.for_template()])
        except Exception:
            return ""

    def _history(self, messages: list[Json]) -> list[Json]:
        """Put calls and their results in a form that this template shows."""
        if not self._shows_calls:
            return _as_plain_turns(messages)
        if self._shows_two_calls:
            return messages
        return [part for message in messages for part in _one_call_each(message)]


def _one_call_each(message: Json) -> list[Json]:
    calls = message.get("tool_calls", ())
    rest = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [{**message, "tool_calls": calls[:1]}, *rest] if rest else [message]


def _as_plain_turns(messages: list[Json]) -> list[Json]:
    turns: list[tuple[Json, list[str]]] = []
    for message in messages:
        parts = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            parts.append(f"{CALL}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}")
        if message["role"] == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if turns and message["role"] == turns[-1][0]["role"] == "tool":  # roles must alternate
            turns[-1][1].extend(parts)
        else:
            turns.append((message, parts))
    return [
        {**m, "role": "user" if m["role"] == "tool" else m["role"], "content": "\n".join(parts)}
        for m, parts in turns
    ]


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """A thread cannot be killed, but a trace function can raise in it at a template's next line."""
    end, previous = time.monotonic() + seconds, sys.gettrace()

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.monotonic() > end:
            raise TimeoutError(f"it ran for over {seconds} s; send less")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
