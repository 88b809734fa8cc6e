"""All the workers that a router knows."""

import asyncio
from collections import deque

from kvmesh.errors import InvalidRequest
from kvmesh.logs import log
from kvmesh.router.connection import Connection
from kvmesh.router.discovery import discover
from kvmesh.router.index import BlockIndex
from kvmesh.router.placement import Candidate
from kvmesh.v1 import admin_pb2

_RECENT_PLACEMENTS = 16  # remembered for each worker


class Pools:
    def __init__(self, roles: dict[str, str], digest: str, wait_for_all: bool) -> None:
        self.digest = digest
        self.changed = asyncio.Event()
        self.index = BlockIndex()
        self.workers: dict[str, Connection] = {}
        self._roles = roles
        self._waiting_for_all = wait_for_all
        self._recent: deque[Connection] = deque()

    async def run(self) -> None:
        """Follow the pools' names. A worker that they drop finishes its requests first."""
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            async for roles in discover(self._roles):
                for address, role in roles.items():
                    if address not in self.workers:
                        worker = Connection(address, role, self.digest, self.index, self._on_change)
                        self.workers[address], tasks[address] = (
                            worker,
                            group.create_task(worker.run()),
                        )
                for address, worker in list(self.workers.items()):
                    worker.leaving = address not in roles
                    if worker.leaving and not worker.own_load:
                        log.info("%s has left its pool", address)
                        tasks.pop(address).cancel()
                        del self.workers[address]
                        self.index.forget(address)
                self._on_change()

    @property
    def serving(self) -> bool:
        decoding = any(w.ready and w.role == "decode" for w in self.workers.values())
        return decoding and not self._waiting_for_all

    def candidates(self) -> list[Candidate]:
        return [worker.candidate for worker in self.workers.values() if worker.ready]

    def max_length(self) -> int:
        return max((w.max_length for w in self.candidates() if w.role == "decode"), default=0)

    def block_sizes(self) -> set[int]:
        return {worker.beat.block_size for worker in self.workers.values() if worker.ready}

    def note_placement(self, worker: Connection) -> None:
        self._recent.append(worker)
        worker.count_recent(1)
        while len(self._recent) > _RECENT_PLACEMENTS * len(self.workers):
            self._recent.popleft().count_recent(-1)

    def statuses(self) -> list[admin_pb2.WorkerStatus]:
        """Only a link's receiver reports it, and both its ends show it."""
        statuses = [worker.status() for worker in self.workers.values()]
        by_id = {status.id: status for status in statuses}
        for worker, own in zip(self.workers.values(), statuses, strict=True):
            for link in worker.beat.links if worker.ready else ():
                for status in own, by_id.get(link.source, own):
                    status.transports[:] = sorted({*status.transports, link.transport})
        return statuses

    async def set_role(self, name: str, role: admin_pb2.Role) -> admin_pb2.WorkerStatus:
        ready = [worker for worker in self.workers.values() if worker.ready]
        named = [worker for worker in ready if name in (worker.address, worker.beat.status.id)]
        if not named:
            raise InvalidRequest("no ready worker has that id or address; see `kvmesh status`")
        if role == admin_pb2.ROLE_PREFILL and [w for w in ready if w.role == "decode"] == named:
            raise InvalidRequest("that is the last decode worker; make another one first")
        await named[0].set_role(role)
        return named[0].status()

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
        if self.workers and all(worker.ready for worker in self.workers.values()):
            self._waiting_for_all = False
        self.changed.set()
