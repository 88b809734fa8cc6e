from kvmesh.cli.options import Model
from kvmesh.cli.supervision import begin_service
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
    from kvmesh.router.main import run_router

    run_router(model, settings, discovery, hub, text, access, mesh_access, drain, metrics)
