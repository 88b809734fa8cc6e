"""A model's tokenizer and chat template."""

import os
import re
from typing import Any

from kvmesh.checkpoint import Checkpoint
from kvmesh.errors import InvalidRequest, StartupError, first_line

Messages = list[dict[str, str]]

_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
_SLICE = 1 << 15  # characters
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._backend = backend = pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self.has_chat_template = bool(pretrained.chat_template)
        self.eos_token_id: int | None = pretrained.eos_token_id
        self._added = backend.get_added_tokens_decoder()
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level = b"ByteLevel" in decoder
        self._byte_fallback = b"ByteFallback" in decoder
        self._anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        if not any(map(checkpoint.has, _FILES)):
            return None
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from transformers import AutoTokenizer

        try:
            return cls(AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False))
        except Exception as error:
            raise StartupError(
                f"cannot load the tokenizer of {checkpoint.name} ({first_line(error)}); "
                "give it a whole tokenizer.json"
            ) from None

    def encode(self, text: str, add_special_tokens: bool = True, limit: int = 2**31) -> list[int]:
        """Text that is clearly over `limit` tokens is refused: a token takes 300 bytes to make."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("the prompt has a lone surrogate; send valid Unicode") from None
        count = 0
        for start in range(0, len(text), _SLICE) if len(text) > max(limit, _SLICE) else ():
            count += len(self.encode(text[start : start + _SLICE], False))
            if count > 1.1 * limit + 100:  # the cuts between slices add a few
                rule = f"the longest context that is served, {limit} tokens"
                raise InvalidRequest(f"the prompt exceeds {rule}; shorten it", "prompt")
        # Only the batch form releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_chat(self, messages: Messages, limit: int) -> list[int]:
        if not self.has_chat_template:
            raise InvalidRequest("the model has no chat template; send a prompt", "messages")
        try:
            text = self._pretrained.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:
            cause = first_line(error)
            raise InvalidRequest(f"the chat template refused the messages: {cause}") from None
        return self.encode(text, False, limit)  # the template writes BOS itself

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None:  # the model's vocabulary is often padded past the tokenizer's
            return b""
        if self._byte_level and token not in self._added:
            return bytes(_BYTE_ALPHABET[character] for character in piece)
        if self._byte_level or self.is_special(token):
            return piece.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # At the start of a text, SentencePiece would drop the token's leading space.
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :].encode()
