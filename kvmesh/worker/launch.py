"""Getting a replica's ranks together: as child processes, or as torchrun started them."""

import os
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from kvmesh.errors import StartupError
from kvmesh.network import join_address, listen, own_host_towards, split_address

_JOIN_SECONDS = 600
_TOKEN_BYTES = 16


@dataclass
class Followers:
    """The ranks after 0, in order."""

    host: str = "127.0.0.1"  # on which they reach rank 0
    sockets: list[socket.socket] = field(default_factory=list)
    children: list[subprocess.Popen[bytes]] = field(default_factory=list)


def torchrun_rank(ranks: int) -> int | None:
    """This process's rank, if torchrun started it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if int(os.environ["WORLD_SIZE"]) != ranks:
        raise StartupError(
            f"torchrun started {os.environ['WORLD_SIZE']} processes for a layout of {ranks}; "
            "make --nnodes times --nproc-per-node equal --tp times --pp"
        )
    return int(os.environ["RANK"])


def spawn(ranks: int) -> Followers:
    followers = Followers()
    for rank in range(1, ranks):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "kvmesh.worker.follower",
                str(theirs.fileno()),
                str(rank),
            ]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        followers.children.append(child)
        followers.sockets.append(ours)
    return followers


def accept(ranks: int) -> Followers:
    """Rank 0's side of `join`. Only a process that can read torchrun's store gets in."""
    host = own_host_towards(os.environ["MASTER_ADDR"])
    token, joined = secrets.token_bytes(_TOKEN_BYTES), dict[int, socket.socket]()
    with listen(host, 0) as listener:
        store = _torchrun_store()
        store.set("token", token)
        store.set("address", join_address(host, listener.getsockname()[1]))
        listener.settimeout(_JOIN_SECONDS)
        try:
            while len(joined) < ranks - 1:
                stream, _ = listener.accept()
                if rank := _greeting(stream, token):
                    joined[rank] = stream
        except TimeoutError:
            raise StartupError(
                f"only {len(joined) + 1} of {ranks} ranks joined in {_JOIN_SECONDS} s; check that "
                f"every node can reach {host}"
            ) from None
    return Followers(host, [joined[rank] for rank in range(1, ranks)])


def join(rank: int) -> socket.socket:
    store = _torchrun_store()
    address = store.get("address").decode()
    try:
        stream = socket.create_connection(split_address(address), _JOIN_SECONDS)
        stream.sendall(store.get("token") + rank.to_bytes(4))
    except OSError as error:
        raise StartupError(
            f"cannot reach rank 0 at {address} ({error}); give torchrun a master address that "
            "every node can reach"
        ) from None
    return stream


def _greeting(stream: socket.socket, token: bytes) -> int:
    """The caller's rank, or 0 if it is no rank of ours."""
    try:
        stream.settimeout(5)
        greeting = stream.recv(_TOKEN_BYTES + 4, socket.MSG_WAITALL)
        if secrets.compare_digest(greeting[:_TOKEN_BYTES], token):
            return int.from_bytes(greeting[_TOKEN_BYTES:])
    except OSError:
        pass
    stream.close()
    return 0


def _torchrun_store() -> Any:
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))
    return dist.PrefixStore(f"kvmesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
