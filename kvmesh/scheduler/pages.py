"""The blocks of the KV cache."""

from collections.abc import Iterable


class PagePool:
    """Hands out every block but 0, which padding writes to."""

    def __init__(self, blocks: int) -> None:
        self.total = blocks
        # A stack: blocks that were just used go out first, so an idle cache is never touched.
        self._free = list(range(blocks - 1, 0, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.total - 1 - len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, blocks: Iterable[int]) -> None:
        self._free.extend(reversed(list(blocks)))
