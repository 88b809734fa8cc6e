import os
import tempfile
import time
from pathlib import Path

from kvmesh.cli.options import Model, command_line
from kvmesh.cli.supervision import TICK_SECONDS, Child, Signals, begin_service, drain_all, stop
from kvmesh.errors import Failure
from kvmesh.settings import (
    DiscoverySettings,
    DrainSettings,
    FrontAccess,
    HubSettings,
    MeshAccess,
    MetricSettings,
    RouterSettings,
    TelemetrySettings,
    TextSettings,
)

_SIBLING_VARIABLE = "_KVMESH_SIBLING"  # a folder that they share, and a number


def router(
    model: Model,
    settings: RouterSettings,
    discovery: DiscoverySettings,
    hub: HubSettings,
    text: TextSettings,
    access: FrontAccess,
    mesh_access: MeshAccess,
    drain: DrainSettings,
    metrics: MetricSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run a router: the gRPC and OpenAI APIs in front of some workers."""
    begin_service("router", telemetry)
    groups = settings, discovery, hub, text, access, mesh_access, drain, metrics
    sibling = os.environ.pop(_SIBLING_VARIABLE, "")
    if not sibling:
        settings.check_ports()
    if not sibling and settings.router_processes > 1:
        command = command_line("router", model, *groups, telemetry)
        _run_siblings(command, settings.router_processes, drain.drain_seconds)
        return
    from kvmesh.router.main import RouterSetup, run_router
    from kvmesh.router.siblings import Siblings

    siblings = Siblings(Path(sibling), settings.router_processes) if sibling else None
    run_router(RouterSetup(model, *groups, siblings))


def _run_siblings(command: tuple[list[str], dict[str, str]], count: int, seconds: float) -> None:
    """They live and die together, so that the sums of their counters never fall."""
    (arguments, variables), signals = command, Signals()
    with tempfile.TemporaryDirectory(prefix="kvmesh-") as folder:
        places = [{_SIBLING_VARIABLE: f"{folder}/{number}"} for number in range(count)]
        children = [Child("a router process", arguments, variables | place) for place in places]
        try:
            while not signals.stopping.is_set():
                for child in children:
                    if (failure := child.failure()) and child.process.returncode:
                        raise Failure(failure)
                    if failure:
                        signals.stopping.set()
                time.sleep(TICK_SECONDS)
            drain_all(children, signals, seconds)
        finally:
            stop(children)
