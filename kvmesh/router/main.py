"""The router's process."""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
import uvloop

from kvmesh.checkpoint import Checkpoint
from kvmesh.errors import Failure, first_line
from kvmesh.logs import log
from kvmesh.models.families import describe
from kvmesh.network import join_address, listen
from kvmesh.router.admin_front import AdminFront
from kvmesh.router.generation import Generator
from kvmesh.router.grpc_front import GrpcFront
from kvmesh.router.openai_front import create_app
from kvmesh.router.pools import Pools
from kvmesh.serving import GrpcServer, Lifetime
from kvmesh.settings import DiscoverySettings, HubSettings, RouterSettings, TextSettings
from kvmesh.text.model import TextModel
from kvmesh.v1.admin_pb2_grpc import add_AdminServicer_to_server
from kvmesh.v1.inference_pb2_grpc import add_InferenceServicer_to_server


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are `Lifetime`'s


def run_router(
    name: str,
    settings: RouterSettings,
    discovery: DiscoverySettings,
    hub: HubSettings,
    text: TextSettings,
) -> None:
    roles = discovery.roles()
    settings.check_ports()
    checkpoint = Checkpoint.open(name, hub.revision, code=text.trust_remote_code)
    shape = describe(checkpoint)
    model = TextModel.load(checkpoint, shape, settings.served_model_name or name, text)
    pools = Pools(roles, shape.digest(), discovery.wait_for_workers)
    uvloop.run(_serve(Generator(model, pools, settings), settings))


async def _serve(generator: Generator, settings: RouterSettings) -> None:
    lifetime, host, pools = Lifetime(), settings.host, generator.pools
    listener = listen(host, settings.http_port, "--http-port")
    services = ["kvmesh.v1.Inference", "kvmesh.v1.Admin"]
    server = GrpcServer(host, settings.grpc_port, "--grpc-port", services)
    add_InferenceServicer_to_server(GrpcFront(generator), server.server)
    add_AdminServicer_to_server(AdminFront(pools), server.server)
    await server.start()
    # Longer than clients keep an idle connection, or one would close as it is being reused.
    config = uvicorn.Config(
        create_app(generator),
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=120,
    )
    jobs = [_HttpServer(config).serve([listener]), _report_health(pools, server), pools.run()]
    tasks = list(map(asyncio.create_task, jobs))

    def on_end(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("the router failed", exc_info=error)
            lifetime.end(Failure(f"the router failed: {first_line(error)}"))

    for task in tasks:
        task.add_done_callback(on_end)
    http, grpc = join_address(host, settings.http_port), join_address(host, settings.grpc_port)
    log.info("listening on http://%s and gRPC %s", http, grpc)
    await lifetime.wait()


async def _report_health(pools: Pools, server: GrpcServer) -> None:
    guarantee = ""
    while True:
        await pools.changed.wait()
        pools.changed.clear()
        await server.set_serving(pools.serving)
        if pools.serving and guarantee != pools.guarantee():
            guarantee = pools.guarantee()
            log.info("serving; guarantee: %s", guarantee)
