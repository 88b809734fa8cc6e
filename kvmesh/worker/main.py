"""A worker's process. It answers health checks while it loads."""

import asyncio
import secrets
from collections.abc import Callable

import uvloop
from prometheus_client import start_http_server

from kvmesh.checkpoint import Checkpoint
from kvmesh.engine.budget import Plan
from kvmesh.logs import log
from kvmesh.metrics import WorkerMetrics
from kvmesh.models.families import describe
from kvmesh.network import dialable, join_address, listen
from kvmesh.serving import GrpcServer, Lifetime
from kvmesh.settings import EngineSettings, HubSettings, LinkSettings, WorkerSettings
from kvmesh.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from kvmesh.worker import launch
from kvmesh.worker.follower import follow
from kvmesh.worker.messages import Setup
from kvmesh.worker.replica import Replica
from kvmesh.worker.service import WorkerService

_PORTS = {"prefill": 50061, "decode": 50071}


def run_worker(
    model: str,
    role: str,
    hub: HubSettings,
    engine: EngineSettings,
    links: LinkSettings,
    worker: WorkerSettings,
) -> None:
    rank = launch.torchrun_rank(engine.layout.ranks)
    if rank:
        follow(launch.join(rank), rank)
    max_links = 16 if links.max_links is None else links.max_links
    checkpoint = Checkpoint.open(model, hub.revision)
    plan = Plan.make(describe(checkpoint), engine, max_links)
    plan.check_transport(links.transport)
    setup = Setup(
        model,
        checkpoint.commit,
        plan,
        f"worker-{secrets.token_hex(4)}",
        role,
        links.transport,
        worker.host,
    )
    gather = launch.spawn if rank is None else launch.accept
    uvloop.run(_serve(setup, worker, gather))


async def _serve(
    setup: Setup, settings: WorkerSettings, gather: Callable[[int], launch.Followers]
) -> None:
    lifetime, metrics, loop = Lifetime(), WorkerMetrics(), asyncio.get_running_loop()
    host, port = settings.host, settings.port or _PORTS[setup.role]
    server = GrpcServer(host, port, "--port", ["kvmesh.v1.Worker"])
    listen(host, settings.metrics_port, "--metrics-port").close()
    metrics_port = start_http_server(settings.metrics_port, host, metrics.registry)[0].server_port
    service = WorkerService(setup, metrics_port)
    metrics.running.set_function(lambda: service.load.running)
    metrics.waiting.set_function(lambda: service.load.waiting)
    metrics.blocks_used.set_function(lambda: service.load.blocks_used)
    add_WorkerServicer_to_server(service, server.server)
    await server.start()
    followers = await asyncio.to_thread(gather, setup.plan.settings.layout.ranks)
    replica = Replica(setup, followers, metrics, lifetime.end)

    async def become_ready() -> None:
        metrics.blocks_total.set(replica.blocks)
        service.become_ready(replica)
        await server.set_serving(True)
        url = f"http://{join_address(dialable(host), metrics_port)}/metrics"
        log.info("%s is ready on %s; metrics at %s", setup.worker_id, join_address(host, port), url)

    replica.start(
        ready=lambda: asyncio.run_coroutine_threadsafe(become_ready(), loop).result(30),
        publish=lambda events: loop.call_soon_threadsafe(service.dispatch, events),
    )
    try:
        await lifetime.wait()
    finally:
        replica.close()
        await server.stop()
