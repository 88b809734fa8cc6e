import json
from typing import Annotated

import typer

from kvmesh.settings import ClientSettings


def status(
    client: ClientSettings,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KVMESH_JSON", help="Print JSON.")
    ] = False,
) -> None:
    """Show each worker's state and cache use."""
    from kvmesh.cli.remote import Remote
    from kvmesh.v1.admin_pb2 import Role, WorkerState

    mesh = Remote(client.target).status()
    workers = [
        {
            "id": worker.id,
            "role": Role.Name(worker.role).removeprefix("ROLE_").lower(),
            "state": WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower(),
            "pid": worker.pid,
            "address": worker.address,
            "metrics_url": worker.metrics_url,
            "blocks_used": worker.blocks_used,
            "blocks_total": worker.blocks_total,
        }
        for worker in mesh.workers
    ]
    if as_json:
        print(json.dumps({"workers": workers}))
        return
    rows = [["WORKER", "STATE", "ADDRESS", "PID", "TPxPP", "RUNNING", "WAITING", "BLOCKS"]]
    for w, named in zip(mesh.workers, workers, strict=True):
        name = w.id if w.pid else named["role"]
        counts = w.requests_running, w.requests_waiting, f"{w.blocks_used}/{w.blocks_total}"
        rows.append(
            list(map(str, (name, named["state"], w.address, w.pid, f"{w.tp}x{w.pp}", *counts)))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"Guarantee: {mesh.guarantee}")
