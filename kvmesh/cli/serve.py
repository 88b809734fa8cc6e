import signal
import socket
import sys
import threading
from contextlib import ExitStack
from typing import Annotated

import typer

from kvmesh.cli.options import Model, PoolSettings, as_flags
from kvmesh.cli.supervision import Child, stop
from kvmesh.errors import Failure
from kvmesh.logs import log, log_to_stderr
from kvmesh.network import dialable, join_address
from kvmesh.settings import (
    DiscoverySettings,
    HubSettings,
    LinkSettings,
    MeshSettings,
    RouterSettings,
    TextSettings,
    WorkerSettings,
)

SamplePrompt = Annotated[
    str, typer.Option(envvar="KVMESH_SAMPLE_PROMPT", help="Answer this once the mesh is ready.")
]


def serve(
    model: Model,
    mesh: MeshSettings,
    router: RouterSettings,
    hub: HubSettings,
    text: TextSettings,
    pools: PoolSettings,
    links: LinkSettings,
    sample_prompt: SamplePrompt = "",
) -> None:
    """Run a whole mesh on this machine, and restart any part of it that dies."""
    from kvmesh.checkpoint import Checkpoint
    from kvmesh.cli.allotment import allot
    from kvmesh.cli.welcome import welcome
    from kvmesh.models.families import describe

    log_to_stderr("serve")
    router.check_ports()
    checkpoint = Checkpoint.open(model, hub.revision)
    hub = HubSettings(checkpoint.commit)  # a worker that restarts must get the same weights
    allotments = allot(describe(checkpoint), mesh, pools, links)
    stopping = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: stopping.set())
    children: list[Child] = []
    with ExitStack() as cleanup:
        cleanup.callback(stop, children)
        addresses: dict[str, list[str]] = {"prefill": [], "decode": []}
        for allotment in allotments:
            log.info("%s", allotment.describe())
            role, port = allotment.role, _reserve_port(cleanup)
            worker = WorkerSettings(port=port, metrics_port=_reserve_port(cleanup))
            flags = as_flags(worker, hub, allotment.engine, allotment.links)
            children.append(Child(f"the {role} worker on port {port}", [role, *flags, "--", model]))
            addresses[role].append(join_address(worker.host, port))
        discovery = DiscoverySettings(
            ",".join(addresses["prefill"]), ",".join(addresses["decode"]), wait_for_workers=True
        )
        children.insert(
            0, Child("the router", ["router", *as_flags(router, discovery, hub, text), "--", model])
        )
        if _await_ready(router, children, stopping):
            # On a thread, since a long answer must not keep Ctrl-C or a restart waiting.
            threading.Thread(target=welcome, args=(router, sample_prompt), daemon=True).start()
        while not stopping.wait(0.1):
            for child in children:
                child.keep_running()


def _reserve_port(cleanup: ExitStack) -> int:
    """Linux lets a worker listen on a port that is bound here, so none is lost in a restart."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port


def _await_ready(router: RouterSettings, children: list[Child], stopping: threading.Event) -> bool:
    """A download takes as long as it takes, so this ends only at a failure or a signal."""
    from http.client import HTTPConnection, HTTPException

    while not stopping.wait(0.1):
        for child in children:
            if (failure := child.failure()) and not stopping.is_set():
                raise Failure(failure)
        connection = HTTPConnection(dialable(router.host), router.http_port, timeout=2)
        try:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return True
        except (OSError, HTTPException):
            pass
        finally:
            connection.close()
    return False
