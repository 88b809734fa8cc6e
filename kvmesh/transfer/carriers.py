"""What moves a piece's bytes once both ends have agreed on it. One class for each transport."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributed import Store

from kvmesh.kernels.groups import gloo_group, nccl_group
from kvmesh.kernels.streams import Mark, own_stream
from kvmesh.transfer.control import OPEN_SECONDS, PIECE_SECONDS, LinkError, Mailbox, while_open
from kvmesh.v1.worker_pb2 import CarryRequest

SENDER, RECEIVER = 0, 1  # ranks in a link's group


class Carrier(Protocol):
    def move(self, staging: Tensor) -> None:
        """Send these bytes, or receive into them. Return once that is complete, or raise."""

    def close(self) -> None: ...


class GrpcCarrier:
    """The bytes follow their announcement on the control stream."""

    _MESSAGE_BYTES = 1 << 20

    def __init__(self, side: int, mailbox: Mailbox) -> None:
        self._side = side
        self._mailbox = mailbox

    def move(self, staging: Tensor) -> None:
        for part in staging.split(self._MESSAGE_BYTES):
            if self._side == SENDER:
                self._mailbox.put(CarryRequest(data=part.cpu().numpy().tobytes()), PIECE_SECONDS)
                continue
            data = self._mailbox.get(PIECE_SECONDS).data
            if len(data) != len(part):
                raise LinkError(f"expected {len(part)} bytes, and got {len(data)}")
            part.copy_(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))

    def close(self) -> None:
        self._mailbox.close()


class GlooCarrier:
    def __init__(self, side: int, store: Store, host: str, device: torch.device) -> None:
        self._side = side
        self._group = gloo_group(store, side, 2, host, OPEN_SECONDS)

    def move(self, staging: Tensor) -> None:
        on_host = staging.cpu()
        post = self._group.send if self._side == SENDER else self._group.recv
        post([on_host], 1 - self._side, 0).wait(timedelta(seconds=PIECE_SECONDS))
        if self._side == RECEIVER and on_host is not staging:
            staging.copy_(on_host)

    def close(self) -> None:
        self._group = None


class NcclCarrier:
    """Communicators on one GPU can deadlock if they cannot all be resident, or if threads race to
    launch on them. So each has few CTAs, and one thread launches for all of them.
    """

    _CTAS = 4
    _launcher = ThreadPoolExecutor(1, "nccl-links")

    def __init__(self, side: int, store: Store, host: str, device: torch.device) -> None:
        self._side = side
        # torch's own timeout stays out of the way: we abort at ours.
        self._group = nccl_group(store, side, 2, 3600, self._CTAS)
        # The first operation connects the peers and blocks until both post it. It stays on this
        # thread, so that a dead peer cannot hold up the launcher.
        try:
            with own_stream(device):
                probe = torch.zeros(1, dtype=torch.uint8, device=device)
                self._finish(self._post(probe, torch.cuda.current_stream(device)), probe)
        except Exception:
            self.close()
            raise

    def move(self, staging: Tensor) -> None:
        stream = torch.cuda.current_stream(staging.device)
        work = self._launcher.submit(self._post, staging, stream).result(PIECE_SECONDS)
        self._finish(work, staging)

    def close(self) -> None:
        self._group.abort()

    def _post(self, staging: Tensor, stream: Any) -> Any:
        post = self._group.send if self._side == SENDER else self._group.recv
        with torch.cuda.device(staging.device), torch.cuda.stream(stream):
            return post([staging], 1 - self._side, 0)

    def _finish(self, work: Any, staging: Tensor) -> None:
        """Poll, since waiting on a stream for a dead peer would never end."""
        started = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - started
            if waited > PIECE_SECONDS:
                raise LinkError(f"NCCL did not finish a piece in {PIECE_SECONDS:g} s")
            time.sleep(min(5e-5 + waited / 10, 0.01))
        work.wait()  # a failed operation counts as completed too, and raises here
        Mark(staging.device).wait()


GROUP_CARRIERS: dict[str, Callable[[int, Store, str, torch.device], Carrier]] = {
    "gloo": GlooCarrier,
    "nccl": NcclCarrier,
}


def transports(setting: str, device: torch.device) -> tuple[str, ...]:
    """Those that a rank accepts, in the order that it tries them."""
    if setting != "auto":
        return (setting,)
    return "nccl" if device.type == "cuda" else "gloo", "grpc"


def join_group(
    transport: str,
    stream: Mailbox,
    side: int,
    store: Callable[[], Store],
    host: str,
    device: torch.device,
) -> Carrier:
    def join() -> Carrier:
        return GROUP_CARRIERS[transport](side, store(), host, device)

    return while_open(stream, join, abandon=lambda carrier: carrier.close())
