"""On rank 0: calling a prefill worker for a fill, and giving up on it when it stops moving."""

import asyncio
import time
from typing import Any

import grpc

from kvmesh.engine.handle import EngineHandle
from kvmesh.fill import Fill, Identity
from kvmesh.network import MESH_GRPC_OPTIONS, join_address, own_host_towards, split_address
from kvmesh.request import Request
from kvmesh.v1.worker_pb2 import PrefillRequest
from kvmesh.v1.worker_pb2_grpc import WorkerStub

SILENCE_SECONDS = 4.0  # with no message: the worker is frozen or cut off
STALL_SECONDS = 60.0  # with messages but no progress; a layer of a large model on a CPU is slow
CONFIRM_SECONDS = 10.0  # from the last piece sent to its arrival


async def hold_lease(
    handle: EngineHandle, fill: Fill, request: Request, address: str, filled: asyncio.Event
) -> None:
    """Whatever happens here, the fill ends, and so the request goes on."""
    reason = "the lease ended"
    try:
        async with grpc.aio.insecure_channel(address, MESH_GRPC_OPTIONS) as channel:
            host = await asyncio.to_thread(own_host_towards, split_address(address)[0])
            await _follow(WorkerStub(channel).Prefill(_call(handle.identity, fill, request, host)))
        await asyncio.wait_for(filled.wait(), CONFIRM_SECONDS)
    except grpc.aio.AioRpcError as error:
        reason = f"{address}: {error.details()}"
    except TimeoutError:
        reason = f"{address} stopped making progress"
    except (OSError, ValueError) as error:
        reason = f"{address}: {error}"
    finally:
        if not filled.is_set():
            handle.engine.drop_fill(fill.key, reason)


async def _follow(call: Any) -> None:
    progress, moved = -1, time.monotonic()
    while (response := await asyncio.wait_for(call.read(), SILENCE_SECONDS)) != grpc.aio.EOF:
        if response.progress != progress:
            progress, moved = response.progress, time.monotonic()
        elif time.monotonic() - moved > STALL_SECONDS:
            raise TimeoutError


def _call(identity: Identity, fill: Fill, request: Request, own_host: str) -> PrefillRequest:
    return PrefillRequest(
        request_id=request.id,
        fingerprint=identity.fingerprint,
        tokens=[*request.prompt, *request.output][: fill.end],
        cache_salt=request.cache_salt,
        worker_id=identity.worker_id,
        fill=fill.key,
        start=fill.start,
        tp=identity.layout.tp,
        pp=identity.layout.pp,
        link_addresses=[join_address(host or own_host, port) for host, port in identity.links],
    )
