"""One request's state in the scheduler."""

from array import array
from typing import NamedTuple

from kvmesh.request import FinishReason, Request


class Sequence:
    def __init__(self, key: int, request: Request, fill: bool = False) -> None:
        self.key = key
        self.sampling = request.sampling  # None: its KV is computed only to be sent
        self.tokens = [*request.prompt, *request.output]
        self.prompt_length = len(request.prompt)
        self.length_limit = self.prompt_length + (self.sampling.max_tokens if self.sampling else 0)
        # The decode worker runs the last known token itself, to sample from it.
        self.fill_end = len(self.tokens) - bool(self.sampling)
        self.cache_salt = request.cache_salt
        self.blocks = array("i")
        self.names: list[bytes] = []  # of its full blocks, as far as they have been needed
        self.offered = 0  # blocks that came from the prefix cache, or have been offered to it
        self.cached_tokens: int | None = None  # found when it was first admitted
        self.computed = 0  # tokens whose KV is written, or will be by a step in flight
        self.unsampled = 0  # tokens that steps in flight will sample
        self.steps = 0  # steps in flight that name its blocks
        self.last_turn = 0
        self.fill = fill  # its KV is to be sent or received, and that has not ended
        self.done = False

    @property
    def streaming(self) -> bool:
        return self.prompt_length < len(self.tokens) <= self.computed + 1

    def finish_reason(self) -> FinishReason | None:
        if self.sampling and self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) == self.length_limit else None


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
