"""Which workers serve a request. A pure function of what the router has heard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_SLOW = 4  # times slower than the best link; less than that may be noise in the measurement


@dataclass(frozen=True)
class Candidate:
    """A ready worker."""

    id: str
    address: str
    role: str
    fingerprint: str
    max_length: int
    load: int  # requests that it is running or has queued
    link_rates: Mapping[str, float] = field(default_factory=dict)  # measured, by sender's id


@dataclass(frozen=True)
class Placement:
    decode: str
    prefill: str = ""  # empty to compute the prompt in place


def place(
    workers: Sequence[Candidate], prompt_length: int, max_tokens: int, remote_min_tokens: int
) -> Placement | None:
    """The least loaded decode worker that fits, and a prefill worker that it can pair with."""
    decodes = _fitting(workers, "decode", prompt_length + max_tokens)
    if not decodes:
        return None
    decode = min(decodes, key=lambda worker: worker.load)
    peers = _fitting(workers, "prefill", prompt_length - 1)
    peers = [worker for worker in peers if worker.fingerprint == decode.fingerprint]
    if not peers or prompt_length < max(2, remote_min_tokens):  # the last token never moves
        return Placement(decode.address)
    best = max(decode.link_rates.values(), default=1)

    def cost(worker: Candidate) -> float:
        """A link that is yet to be made counts as fast, so that it gets tried."""
        return (worker.load + 1) * max(1, best / _SLOW / decode.link_rates.get(worker.id, best))

    return Placement(decode.address, min(peers, key=cost).address)


def _fitting(workers: Sequence[Candidate], role: str, length: int) -> list[Candidate]:
    return [worker for worker in workers if worker.role == role and worker.max_length >= length]
