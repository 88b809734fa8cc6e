"""What the router and the workers have alike: a gRPC server, and a way to end."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvmesh.errors import RequestError
from kvmesh.network import GRPC_OPTIONS, join_address, listen


class GrpcServer:
    """With standard health and reflection. It reports NOT_SERVING until told otherwise."""

    def __init__(self, host: str, port: int, flag: str, services: list[str]) -> None:
        listen(host, port, flag).close()  # gRPC's own error would not say why
        self.server = grpc.aio.server(options=GRPC_OPTIONS)
        self.server.add_insecure_port(join_address(host, port))
        self._services = services
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    async def start(self) -> None:
        await self.set_serving(False)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in "", *self._services:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self.server.stop(0)


@contextlib.asynccontextmanager
async def errors_as_status(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(grpc.StatusCode[error.grpc_code], str(error))


class Lifetime:
    """Ends at SIGINT or SIGTERM, or at the first failure that any thread reports."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reason: asyncio.Future[Exception | None] = self._loop.create_future()
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) != signal.SIG_IGN:
                self._loop.add_signal_handler(number, self.end, None)

    def end(self, reason: Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so it has ended already
            self._loop.call_soon_threadsafe(self._end, reason)

    async def wait(self) -> None:
        if reason := await self._reason:
            raise reason

    def _end(self, reason: Exception | None) -> None:
        if not self._reason.done():
            self._reason.set_result(reason)
