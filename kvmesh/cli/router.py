from kvmesh.cli.options import Model
from kvmesh.cli.supervision import begin_service
from kvmesh.settings import (
    DiscoverySettings,
    DrainSettings,
    FrontAccess,
    HubSettings,
    MeshAccess,
    RouterSettings,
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
) -> None:
    """Run a router: the gRPC and OpenAI APIs in front of some workers."""
    begin_service("router")
    from kvmesh.router.main import run_router

    run_router(model, settings, discovery, hub, text, access, mesh_access, drain)
