"""Named arrays of 32-bit words in one buffer, for the inputs that only some steps have."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class Arrays(Struct, frozen=True, array_like=True):
    """Each starts on 16 bytes, as the kernels were compiled to expect."""

    spans: dict[str, tuple[int, int]]  # in words
    data: bytes

    @classmethod
    def join(cls, **arrays: Iterable[Any]) -> "Arrays":
        """Each array is given as pieces that have the buffer protocol."""
        spans, pieces, size = {}, [], 0
        for name, own in arrays.items():
            start, views = size, [memoryview(piece) for piece in own]
            size += sum(view.nbytes for view in views)
            spans[name] = start // 4, size // 4
            pieces += [*views, memoryview(bytes(-size % 16))]
            size += -size % 16
        return cls(spans, b"".join(pieces))
