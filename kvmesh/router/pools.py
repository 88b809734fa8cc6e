"""All the workers that a router knows."""

import asyncio

from kvmesh.router.connection import Connection
from kvmesh.router.placement import Candidate


class Pools:
    def __init__(self, roles: dict[str, str], digest: str, wait_for_all: bool) -> None:
        self.changed = asyncio.Event()
        self.workers = {
            address: Connection(address, role, digest, self._on_change)
            for address, role in roles.items()
        }
        self._waiting_for_all = wait_for_all

    @property
    def serving(self) -> bool:
        decoding = any(w.ready and w.role == "decode" for w in self.workers.values())
        return decoding and not self._waiting_for_all

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(
                w.beat.status.id,
                w.address,
                w.role,
                w.beat.fingerprint,
                w.beat.max_length,
                w.load,
                w.beat.link_rates,
            )
            for w in self.workers.values()
            if w.ready
        ]

    def max_length(self) -> int:
        return max((w.max_length for w in self.candidates() if w.role == "decode"), default=0)

    def guarantee(self) -> str:
        beats = [worker.beat for worker in self.workers.values() if worker.ready]
        if not beats:
            return "none yet: no worker is ready"
        if len({beat.fingerprint for beat in beats}) > 1:
            return (
                "none: workers differ in weights, --dtype or --block-size, so answers depend on "
                "the worker, and only equal workers pair"
            )
        if beats[0].arithmetic and len({beat.arithmetic for beat in beats}) == 1:
            return "same bits: batching, chunking, hand-off and preemption change no result"
        return "equal to rounding: the same bits need the cpu kernels and one --tp on every worker"

    def _on_change(self) -> None:
        if all(worker.ready for worker in self.workers.values()):
            self._waiting_for_all = False
        self.changed.set()
