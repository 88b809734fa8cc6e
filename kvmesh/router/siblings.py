"""Several router processes on one pair of ports. Each answers /metrics with the sum of all."""

import asyncio
import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvmesh.errors import Unavailable

_ANSWER_SECONDS = 5
_SHARED = "kvmesh_workers", "kvmesh_target_seconds", "vllm:"  # each process sees these whole


@dataclass(frozen=True)
class Siblings:
    """They meet in a private folder, where each has a socket named by its number."""

    own_socket: Path
    count: int

    def drain_all(self) -> None:
        os.kill(os.getppid(), signal.SIGTERM)

    async def offer(self, registry: CollectorRegistry) -> None:
        def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(generate_latest(registry))
            writer.close()

        server = await asyncio.start_unix_server(answer, self.own_socket)
        await server.serve_forever()

    async def scrape(self) -> bytes:
        """A part would look like a reset of the counters, so it is all or nothing."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                texts = await asyncio.gather(*map(self._read, range(self.count)))
        except OSError:
            raise Unavailable("one of the router's processes did not answer; retry") from None
        return generate_latest(_Sum(texts))

    async def _read(self, number: int) -> str:
        reader, writer = await asyncio.open_unix_connection(self.own_socket.with_name(str(number)))
        try:
            return (await reader.read()).decode()
        finally:
            writer.close()


@dataclass(frozen=True)
class _Sum:
    texts: Iterable[str]

    def collect(self) -> Iterator[Metric]:
        for family, *others in zip(*map(text_string_to_metric_families, self.texts), strict=True):
            for other in others if not family.name.startswith(_SHARED) else ():
                pairs = zip(family.samples, other.samples, strict=True)
                family.samples = [a._replace(value=a.value + b.value) for a, b in pairs]
            yield family
