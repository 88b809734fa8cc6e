"""The threads on which requests are parsed, templated and tokenized, so that no stream stalls."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvmesh.errors import Overloaded

_LARGE_BYTES = 256 << 10
_LEAST_BYTES = 16 << 10  # what a small request counts for
_LANE_BYTES = 512 << 20

T = TypeVar("T")


class Intake:
    """Large requests have a lane of their own, so that a small one never waits behind them."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(4, "intake"), ThreadPoolExecutor(2, "intake-large")
        self._bytes = [0, 0]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        lane, size = size > _LARGE_BYTES, max(size, _LEAST_BYTES)
        if self._bytes[lane] + size > _LANE_BYTES:
            raise Overloaded("too many requests wait to be read; retry")
        self._bytes[lane] += size
        try:
            return await asyncio.wrap_future(self._threads[lane].submit(work))
        finally:
            self._bytes[lane] -= size
