"""The router's stream to one worker."""

import asyncio
import itertools
from collections.abc import Callable
from functools import cached_property

import grpc

from kvmesh.blocks import split_names
from kvmesh.errors import Unavailable
from kvmesh.logs import log
from kvmesh.network import MESH_GRPC_OPTIONS, join_address, split_address
from kvmesh.router.index import BlockIndex
from kvmesh.router.placement import Candidate
from kvmesh.v1 import admin_pb2, worker_pb2
from kvmesh.v1.worker_pb2_grpc import WorkerStub

SILENCE_SECONDS = 4  # a worker sends four heartbeats in each
_RETRY_SECONDS = 0.2

# An item for each token, so max_tokens bounds it. A client that does not read blocks no one.
Outputs = asyncio.Queue[worker_pb2.Output]


class Connection:
    """It dials again for as long as it runs, so a restarted worker rejoins by itself."""

    def __init__(
        self, address: str, role: str, digest: str, index: BlockIndex, changed: Callable[[], None]
    ) -> None:
        self.address = address
        self.beat = worker_pb2.Heartbeat()
        self.beat.status.MergeFrom(admin_pb2.WorkerStatus(id=address, role=f"ROLE_{role.upper()}"))
        self.state = admin_pb2.WORKER_STATE_STARTING
        self.leaving = False  # its pool no longer lists it
        self._prompts: dict[str, int] = {}  # tokens placed here, by request with no token yet
        self._recent = 0
        self._index = index
        self._digest = digest
        self._changed = changed
        self._numbers = itertools.count(1)
        self._requests: dict[int, Outputs] = {}
        self._outbox = worker_pb2.SessionRequest()
        self._has_mail = asyncio.Event()
        self._heard = False
        self._has_vocabulary = False  # in this session
        self._load_at_beat = self._others_tokens = 0

    @property
    def role(self) -> str:
        return "prefill" if self.beat.status.role == admin_pb2.ROLE_PREFILL else "decode"

    @property
    def ready(self) -> bool:
        return self.state == admin_pb2.WORKER_STATE_READY and not self.leaving

    @property
    def own_load(self) -> int:
        return max(len(self._requests), len(self._prompts))

    @cached_property
    def candidate(self) -> Candidate:
        """The heartbeat knows of other routers' requests, and this router of its newest."""
        beat, status, rates = self.beat, self.beat.status, dict[str, float]()
        for link in beat.links:
            rates[link.source] = min(link.rate, rates.get(link.source, link.rate))
        others = max(0, status.requests_running + status.requests_waiting - self._load_at_beat)
        return Candidate(
            id=status.id,
            address=self.address,
            role=self.role,
            fingerprint=beat.fingerprint,
            max_length=beat.max_length,
            free_tokens=(status.blocks_total - 1 - status.blocks_used) * beat.block_size,
            load=self.own_load + others,
            recent=self._recent,
            queued_tokens=sum(self._prompts.values()) + self._others_tokens,
            prefill_rate=beat.prefill_rate,
            link_rates=rates,
        )

    def count_recent(self, change: int) -> None:
        self._recent += change
        self._outdate()

    def expect_prompt(self, request_id: str, tokens: int) -> None:
        """Count work that its heartbeats do not show yet, until the request's first token."""
        self._prompts[request_id] = tokens
        self._outdate()

    def forget_prompt(self, request_id: str) -> None:
        if self._prompts.pop(request_id, None) is not None:
            self._outdate()

    async def set_role(self, role: admin_pb2.Role) -> None:
        async with grpc.aio.insecure_channel(self.address, MESH_GRPC_OPTIONS) as channel:
            try:
                await WorkerStub(channel).Assign(
                    worker_pb2.AssignRequest(role=role), timeout=SILENCE_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                raise Unavailable(f"{self.address} did not answer: {error.details()}") from None
        self.beat.status.role = role
        self._outdate()
        self._changed()

    def status(self) -> admin_pb2.WorkerStatus:
        status = admin_pb2.WorkerStatus()
        status.CopyFrom(self.beat.status)
        status.address, status.state = self.address, self.state
        if self.beat.metrics_port:
            host = split_address(self.address)[0]
            status.metrics_url = f"http://{join_address(host, self.beat.metrics_port)}/metrics"
        if not self.ready:
            status.blocks_used = status.requests_running = status.requests_waiting = 0
        return status

    def start(self, start: worker_pb2.Start, vocabulary: bytes = b"") -> tuple[int, Outputs]:
        if vocabulary and not self._has_vocabulary:
            self._outbox.vocabulary, self._has_vocabulary = vocabulary, True
        start.number = number = next(self._numbers)
        self._requests[number] = outputs = Outputs()
        self._outdate()
        self._outbox.starts.append(start)
        self._has_mail.set()
        return number, outputs

    def cancel(self, number: int) -> None:
        """Nothing happens if the request has ended."""
        self._outdate()
        if self._requests.pop(number, None):
            self._outbox.cancels.append(number)
            self._has_mail.set()

    async def run(self) -> None:
        while True:
            async with grpc.aio.insecure_channel(self.address, MESH_GRPC_OPTIONS) as channel:
                call = WorkerStub(channel).Session()
                tasks = [asyncio.create_task(job) for job in (self._read(call), self._watch())]
                writer = asyncio.create_task(self._write(call))
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    self._lose(done.pop().result())
                finally:
                    for task in (*tasks, writer):
                        task.cancel()
                    await asyncio.gather(*tasks, writer, return_exceptions=True)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read(self, call: grpc.aio.StreamStreamCall) -> str:
        try:
            async for response in call:
                self._heard = True
                if response.stored or response.evicted:
                    stored, evicted = split_names(response.stored), split_names(response.evicted)
                    self._index.update(self.address, stored, evicted)
                for output in response.outputs:
                    if outputs := self._requests.get(output.number):
                        outputs.put_nowait(output)
                        if output.finish_reason or output.error:
                            del self._requests[output.number]
                if response.HasField("heartbeat"):
                    self._on_heartbeat(response.heartbeat)
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        return "it closed the stream"

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            mail, self._outbox = self._outbox, worker_pb2.SessionRequest()
            if mail.vocabulary:
                await call.write(worker_pb2.SessionRequest(vocabulary=mail.vocabulary))
            # One at a time, since many long prompts would exceed the limit on a message.
            for start in mail.starts:
                await call.write(worker_pb2.SessionRequest(starts=[start]))
            if mail.cancels:
                await call.write(worker_pb2.SessionRequest(cancels=mail.cancels))

    async def _watch(self) -> str:
        """Counts its own ticks, so that a pause in this process is not blamed on the worker."""
        quiet = 0
        while quiet < 4 * SILENCE_SECONDS:
            await asyncio.sleep(0.25)
            quiet, self._heard = 0 if self._heard else quiet + 1, False
        return f"it was silent for {SILENCE_SECONDS} s"

    def _on_heartbeat(self, beat: worker_pb2.Heartbeat) -> None:
        role, self.beat, state = self.role, beat, beat.status.state
        self._load_at_beat = self.own_load
        self._others_tokens = max(0, beat.queued_tokens - sum(self._prompts.values()))
        self._outdate()
        if role != self.role:
            self._changed()
        if beat.model_digest != self._digest:
            state = admin_pb2.WORKER_STATE_MISMATCHED
            if state != self.state:
                log.warning("%s runs another model or version, and gets no work", self.address)
        self._become(state)

    def _lose(self, reason: str) -> None:
        if self.ready:
            log.warning("lost %s at %s: %s", self.beat.status.id, self.address, reason)
        error = f"the worker at {self.address} was lost ({reason}); retry the request"
        for outputs in self._requests.values():
            outputs.put_nowait(worker_pb2.Output(error=error, error_code="UNAVAILABLE"))
        self._requests.clear()
        self._outbox.Clear()
        self._has_vocabulary = False
        self._index.forget(self.address)  # the next session starts with the whole cache
        if self.beat.status.pid:
            self._become(admin_pb2.WORKER_STATE_LOST)

    def _outdate(self) -> None:
        self.__dict__.pop("candidate", None)

    def _become(self, state: admin_pb2.WorkerState) -> None:
        if state != self.state:
            self.state = state
            self._changed()
