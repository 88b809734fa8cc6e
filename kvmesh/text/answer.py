"""Turning an answer's tokens into text as they come."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from kvmesh.request import FinishReason, Token
from kvmesh.text.model import TextModel


class Delta(NamedTuple):
    token: Token
    text: str
    finish_reason: FinishReason | None


class Answer:
    """Holds back only an unfinished character, and text that may yet become a stop string."""

    def __init__(self, model: TextModel, stops: Sequence[str] = ()) -> None:
        self._model = model
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: Token, reason: FinishReason | None) -> Delta:
        """`reason` is the worker's. A stop token is counted, but its text does not show."""
        raw = b"" if reason == "stop" else self._model.text_bytes(token.id)
        text = self._held + self._decoder.decode(raw, reason is not None)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:  # the one that ends first wins, however the tokens cut the text
            return Delta(token, text[: min(found)[1]], "stop")
        certain = len(text)
        for stop in () if reason else self._stops:
            certain = min(certain, _overhang(text, stop))
        self._held = text[certain:]
        return Delta(token, text[:certain], reason)


def _overhang(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
