"""Prometheus metrics. Every series but a link's exists from start-up."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"kvmesh_{name}", help, labels, registry=self.registry)

    def _gauge(self, name: str, help: str, *labels: str) -> Gauge:
        return Gauge(f"kvmesh_{name}", help, labels, registry=self.registry)


class WorkerMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        counter, gauge = self._counter, self._gauge
        self.prompt_tokens = counter(
            "prompt_tokens_computed", "Prompt tokens run through the model"
        )
        self.cached_tokens = counter("prompt_tokens_cached", "Prompt tokens found in the cache")
        self.generated_tokens = counter("tokens_generated", "Tokens sampled and kept")
        self.preemptions = counter("preemptions", "Requests that gave up their blocks to others")
        self.sent_bytes = counter("kv_sent_bytes", "KV sent, over all ranks")
        self.received_bytes = counter("kv_received_bytes", "KV received, over all ranks")
        self.handoffs = counter("handoffs", "Hand-offs that completed")
        self.handoff_failures = counter("handoff_failures", "Hand-offs that failed")
        self.links = counter("links_opened", "Links opened to send KV", "transport")
        self.link_fallbacks = counter("link_fallbacks", "Links that fell back to gRPC")
        self.running = gauge("requests_running", "Requests that hold blocks")
        self.waiting = gauge("requests_waiting", "Requests that wait for blocks")
        self.blocks_used = gauge("kv_blocks_used", "Blocks held by live requests")
        self.blocks_total = gauge("kv_blocks", "Blocks in the cache")
        self.link_rate = gauge(
            "link_bytes_per_second", "Measured rate of an open link", "source", "ranks", "transport"
        )
        for transport in "nccl", "gloo", "grpc":
            self.links.labels(transport)


class RouterMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.requests = self._counter("requests", "Requests that ended", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of accepted requests")
        self.output_tokens = self._counter("output_tokens", "Tokens returned to clients")
        self.failovers = self._counter("failovers", "Requests that went on elsewhere", "cause")
        self.active = self._gauge("requests_active", "Requests that have not ended")
        self.first_token = Histogram(
            "kvmesh_time_to_first_token_seconds",
            "From placing a request to its first token",
            buckets=_SECONDS,
            registry=self.registry,
        )
        for outcome in "stop", "length", "cancelled", "refused", "failed":
            self.requests.labels(outcome)
        for cause in "lost", "drained":
            self.failovers.labels(cause)
