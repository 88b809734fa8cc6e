from kvmesh.cli.options import Model
from kvmesh.cli.supervision import begin_service
from kvmesh.settings import DiscoverySettings, RouterSettings


def router(model: Model, settings: RouterSettings, discovery: DiscoverySettings) -> None:
    """Run a router: the gRPC and OpenAI APIs in front of some workers."""
    begin_service("router")
    from kvmesh.router.main import run_router

    run_router(model, settings, discovery)
