"""The router's stream to one worker."""

import asyncio
import itertools
from collections.abc import Callable

import grpc

from kvmesh.logs import log
from kvmesh.network import MESH_GRPC_OPTIONS, join_address, split_address
from kvmesh.v1 import admin_pb2, worker_pb2
from kvmesh.v1.worker_pb2_grpc import WorkerStub

SILENCE_SECONDS = 4  # a worker sends four heartbeats in each
_RETRY_SECONDS = 0.2

# An item for each token, so max_tokens bounds it. A client that does not read blocks no one.
Outputs = asyncio.Queue[worker_pb2.Output]


class Connection:
    """It dials again for as long as it runs, so a restarted worker rejoins by itself."""

    def __init__(self, address: str, role: str, digest: str, changed: Callable[[], None]) -> None:
        self.address = address
        self.beat = worker_pb2.Heartbeat()
        self.beat.status.MergeFrom(admin_pb2.WorkerStatus(id=address, role=f"ROLE_{role.upper()}"))
        self.state = admin_pb2.WORKER_STATE_STARTING
        self.prefills: set[str] = set()  # requests that it prefills and that have no token yet
        self._digest = digest
        self._changed = changed
        self._numbers = itertools.count(1)
        self._requests: dict[int, Outputs] = {}
        self._outbox = worker_pb2.SessionRequest()
        self._has_mail = asyncio.Event()
        self._heard = False

    @property
    def role(self) -> str:
        return "prefill" if self.beat.status.role == admin_pb2.ROLE_PREFILL else "decode"

    @property
    def ready(self) -> bool:
        return self.state == admin_pb2.WORKER_STATE_READY

    @property
    def load(self) -> int:
        """The heartbeat knows of other routers' requests, and this router of its newest."""
        status = self.beat.status
        own = len(self._requests) + len(self.prefills)
        return max(own, status.requests_running + status.requests_waiting)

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

    def start(self, start: worker_pb2.Start) -> tuple[int, Outputs]:
        start.number = number = next(self._numbers)
        self._requests[number] = outputs = Outputs()
        self._outbox.starts.append(start)
        self._has_mail.set()
        return number, outputs

    def cancel(self, number: int) -> None:
        """Nothing happens if the request has ended."""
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
        self.beat, state = beat, beat.status.state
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
        if self.beat.status.pid:
            self._become(admin_pb2.WORKER_STATE_LOST)

    def _become(self, state: admin_pb2.WorkerState) -> None:
        if state != self.state:
            self.state = state
            self._changed()
