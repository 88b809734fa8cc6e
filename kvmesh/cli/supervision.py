"""The processes that `serve` starts. Each has a socket to it, which it exits on losing."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

from kvmesh.logs import log, log_to_stderr

_SOCKET_VARIABLE = "_KVMESH_SUPERVISOR"
_FIRST_DELAY, _LONGEST_DELAY, _STEADY_SECONDS = 0.5, 30.0, 60.0
_STOP_SECONDS = 4

_supervisor: socket.socket | None = None


class Child:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name = name
        self._arguments = arguments
        self._delay = _FIRST_DELAY
        self._restart_at: float | None = None
        self._start()

    def failure(self) -> str | None:
        """Why it exited, if it has."""
        code = self.process.poll()
        if code is None:
            return None
        try:
            said = self._socket.recv(1 << 16, socket.MSG_DONTWAIT).decode(errors="replace")
        except OSError:
            said = ""
        if code == -signal.SIGKILL:
            return f"{self.name} was killed; if memory ran out, lower --kv-blocks or the replicas"
        return said or f"{self.name} exited with status {code}"

    def keep_running(self) -> None:
        """Restart it if it has exited, after a delay that doubles while it keeps failing."""
        now = time.monotonic()
        if self._restart_at is None and (failure := self.failure()):
            if now - self._started > _STEADY_SECONDS:
                self._delay = _FIRST_DELAY
            log.warning("%s; restarting %s in %g s", failure, self.name, self._delay)
            self._restart_at = now + self._delay
            self._delay = min(2 * self._delay, _LONGEST_DELAY)
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            self._socket.close()
            self._start()

    def _start(self) -> None:
        # Its flags say all. A variable meant for `serve`, such as a port, would mislead it.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("KVMESH_")}
        self._socket, theirs = socket.socketpair()
        with theirs:
            environment[_SOCKET_VARIABLE] = str(theirs.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvmesh", *self._arguments],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        self._started = time.monotonic()


def stop(children: list[Child]) -> None:
    """The first, which is the router, goes before the rest, or it would report them lost."""
    _stop(children[:1])
    _stop(children[1:])


def _stop(children: list[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        try:
            child.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait(30)


def begin_service(name: str) -> None:
    """Set up logging, and tie this process to `serve` if that started it."""
    global _supervisor
    log_to_stderr(name)
    if descriptor := os.environ.pop(_SOCKET_VARIABLE, None):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for `serve` to handle
        _supervisor = socket.socket(fileno=int(descriptor))
        _supervisor.set_inheritable(False)
        threading.Thread(target=_exit_with, args=(_supervisor,), daemon=True).start()


def report_error(message: str) -> None:
    """Under `serve`, several processes may meet one fault, and it prints only the first."""
    message = " ".join(message.split())
    if _supervisor:
        _supervisor.sendall(message.encode())
    else:
        print(f"error: {message}", file=sys.stderr)


def _exit_with(supervisor: socket.socket) -> None:
    try:
        supervisor.recv(1)
    finally:
        os._exit(1)
