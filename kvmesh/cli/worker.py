from kvmesh.cli.options import Model
from kvmesh.cli.supervision import begin_service
from kvmesh.settings import EngineSettings, LinkSettings, WorkerSettings


def prefill(
    model: Model, worker: WorkerSettings, engine: EngineSettings, links: LinkSettings
) -> None:
    """Run a prefill worker, which computes prompts' KV and sends it."""
    _run(model, "prefill", worker, engine, links)


def decode(
    model: Model, worker: WorkerSettings, engine: EngineSettings, links: LinkSettings
) -> None:
    """Run a decode worker, which generates tokens."""
    _run(model, "decode", worker, engine, links)


def _run(
    model: str, role: str, worker: WorkerSettings, engine: EngineSettings, links: LinkSettings
) -> None:
    begin_service(role)
    from kvmesh.worker.main import run_worker

    run_worker(model, role, engine, links, worker)
