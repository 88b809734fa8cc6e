"""A replica as rank 0 sees it: the engine, its own rank, and the sockets to the others."""

import contextlib
import faulthandler
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvmesh.engine.commands import Command
from kvmesh.engine.loop import Engine, Event, Ranks
from kvmesh.engine.packing import Packer
from kvmesh.errors import Failure, StartupError, first_line
from kvmesh.fill import Counted, Identity, LinkRate
from kvmesh.logs import log
from kvmesh.metrics import WorkerMetrics
from kvmesh.scheduler.scheduler import Limits, Scheduler
from kvmesh.worker.launch import Followers
from kvmesh.worker.messages import Failed, FromRank, Pulse, RankSocket, Setup

if TYPE_CHECKING:
    from kvmesh.worker.rank import Rank

STALL_SECONDS = 60  # with a step owed and no rank finishing a layer
SILENCE_SECONDS = 5  # with no pulse from a rank, busy or not


class Replica:
    """`fail` is told, from any thread, why the replica cannot go on."""

    engine: Engine
    identity: Identity
    blocks: int

    def __init__(
        self,
        setup: Setup,
        followers: Followers,
        metrics: WorkerMetrics,
        fail: Callable[[Exception], None],
    ) -> None:
        self._setup = setup
        self._followers = followers
        self._metrics = metrics
        self._on_failure = fail
        self._failed = threading.Event()
        self.links: dict[tuple[str, str, str], LinkRate] = {}
        self._closed = threading.Event()
        self._sockets = [RankSocket(stream, FromRank) for stream in followers.sockets]
        self._pulses = [0] * len(self._sockets)
        self._silences = [0] * len(self._sockets)
        self._rank: Rank
        self._threads: list[threading.Thread] = []
        for index in range(len(self._sockets)):
            threading.Thread(target=self._read, args=(index,), daemon=True).start()

    def start(self, ready: Callable[[], object], publish: Callable[[list[Event]], object]) -> None:
        """Load and then run the engine, on a thread of its own."""
        self._start_thread("engine", self._run, ready, publish)

    def progress(self) -> int:
        return self._rank.progress + sum(self._pulses)

    def close(self) -> None:
        self._closed.set()
        for child in self._followers.children:
            child.kill()
        for child in self._followers.children:
            child.wait(30)

    def release(self) -> None:
        """After `close`, in a process that goes on: give back the weights and the cache."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(STALL_SECONDS)
        if rank := self.__dict__.pop("_rank", None):
            rank.release()

    def _start_thread(self, name: str, target: Callable[..., None], *args: object) -> None:
        self._threads.append(threading.Thread(target=target, args=args, name=name, daemon=True))
        self._threads[-1].start()

    def _run(self, ready: Callable[[], object], publish: Callable[[list[Event]], object]) -> None:
        try:
            self._load()
            ready()
            while not self._closed.is_set():
                self.engine.turn(publish)
        except StartupError as error:
            self._fail(error)
        except Exception as error:
            # If a rank has gone, that is the cause, and it is about to be reported.
            if not self._failed.wait(0.5) and not self._closed.is_set():
                log.exception("the engine failed")
                self._fail(Failure(f"the engine failed: {first_line(error)}"))

    def _fail(self, error: Exception) -> None:
        if not self._failed.is_set() and not self._closed.is_set():
            self._failed.set()
            self._on_failure(error)

    def _load(self) -> None:
        from torch.distributed import HashStore, Store

        from kvmesh.kernels.groups import host_store
        from kvmesh.worker.loading import START_SECONDS, Place
        from kvmesh.worker.rank import Rank

        setup, host = self._setup, self._followers.host
        plan, settings = setup.plan, setup.plan.settings
        store: Store = HashStore()
        if self._sockets:
            store = shared = host_store(host, START_SECONDS)
            setup = replace(setup, store_host=host, store_port=shared.port)
        for stream in self._sockets:
            stream.send(setup)
        remote = any(stream.own_host for stream in self._sockets)
        place = Place(0, settings.layout.ranks, store, host, on_many_nodes=remote)
        self._rank = rank = Rank(setup, place, self._on_report)
        self.blocks = rank.blocks
        self.identity = Identity(
            setup.worker_id,
            rank.fingerprint,
            settings.layout,
            rank.links,
            plan.shape.vocab_size,
            plan.longest_context(rank.blocks),
        )
        limits = Limits(
            rank.blocks,
            settings.block_size,
            settings.max_num_seqs,
            plan.step_tokens,
            settings.pp,
            settings.micro_batch_size,
            look_ahead=settings.device == "cuda" and settings.pp == 1,
            live_prompt_tokens=plan.live_prompt_tokens,
            model_digest="" if settings.no_enable_prefix_caching else plan.shape.digest(),
        )
        packer = Packer(settings.block_size, plan.graph_sizes)
        ranks = Ranks(settings.layout.ranks, self._send)
        self.engine = Engine(Scheduler(limits), packer, ranks, self._metrics)
        self._start_thread("watchdog", self._watch)

    def _send(self, command: Command) -> None:
        for stream in self._sockets:
            stream.send(command)
        self._rank.execute(command)

    def _on_report(self, report: FromRank) -> None:
        if isinstance(report, Counted):
            metric = getattr(self._metrics, report.metric)
            (metric.labels(report.label) if report.label else metric).inc(report.amount)
        elif isinstance(report, LinkRate):
            self._on_link_rate(report)
        elif isinstance(report, Failed):
            self._fail((StartupError if report.at_startup else Failure)(report.reason))
        elif not isinstance(report, Pulse):
            self.engine.report(report)

    def _on_link_rate(self, rate: LinkRate) -> None:
        link = rate.source, rate.ranks, rate.transport
        self._metrics.link_rate.labels(*link).set(rate.bytes_per_second)
        self.links[link] = rate
        if not rate.bytes_per_second:
            self._metrics.link_rate.remove(*link)
            self.links.pop(link, None)

    def _read(self, index: int) -> None:
        try:
            while True:
                report = self._sockets[index].receive()
                self._silences[index] = 0
                if isinstance(report, Pulse):
                    self._pulses[index] = report.progress
                self._on_report(report)
        except (EOFError, OSError):
            self._fail(Failure(f"rank {index + 1} exited; see its log, and whether memory ran out"))

    def _watch(self) -> None:
        """Counts its own ticks, so that a suspended machine is not taken for a stalled one."""
        seen, still, fault = -1, 0, ""
        while not fault and not self._closed.wait(1):
            progress = self.progress()
            still = still + 1 if self.engine.busy and progress == seen else 0
            seen = progress
            if still >= STALL_SECONDS:
                fault = f"no rank has made progress for {STALL_SECONDS} s"
            for index in range(len(self._silences)):
                self._silences[index] += 1
                if self._silences[index] > SILENCE_SECONDS:
                    fault = f"rank {index + 1} has been silent for {SILENCE_SECONDS} s"
        if fault:
            with contextlib.suppress(Exception):  # stderr may be no real file
                faulthandler.dump_traceback(sys.stderr)
            self._fail(Failure(f"{fault}; restart the worker"))
