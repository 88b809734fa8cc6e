"""The one request path behind both fronts."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from kvmesh.errors import RequestError, Unavailable
from kvmesh.metrics import RouterMetrics
from kvmesh.router.dispatch import Dispatcher
from kvmesh.router.pools import Pools
from kvmesh.settings import RouterSettings
from kvmesh.text.answer import Answer, Delta
from kvmesh.text.ask import Accepted, Ask
from kvmesh.text.model import TextModel


class Generator:
    def __init__(self, model: TextModel, pools: Pools, settings: RouterSettings) -> None:
        self.model = model
        self.pools = pools
        self.metrics = RouterMetrics()
        self._dispatcher = Dispatcher(pools, settings)

    async def accept(self, ask: Ask) -> Accepted:
        """On a thread, so that tokenizing a long prompt stalls no stream."""
        if not self.pools.serving:
            raise Unavailable("the workers are not ready; see `kvmesh status`, and retry")
        return await asyncio.to_thread(ask.accept, self.model, self.pools.max_length())

    async def generate(self, accepted: Accepted) -> AsyncGenerator[Delta, None]:
        """One delta for each token. Closing this stops the worker."""
        metrics, outcome, began = self.metrics, "cancelled", time.monotonic()
        metrics.active.inc()
        metrics.prompt_tokens.inc(len(accepted.request.prompt))
        answer = Answer(self.model, accepted.stop)
        tokens = self._dispatcher.run(accepted.request, accepted.sampling, accepted.receipt)
        try:
            async with aclosing(tokens):
                async for token, reason in tokens:
                    if began:
                        metrics.first_token.observe(time.monotonic() - began)
                        began = 0
                    metrics.output_tokens.inc()
                    delta = answer.add(token, reason)
                    outcome = delta.finish_reason or outcome
                    yield delta
                    if delta.finish_reason:
                        return
        except RequestError:
            outcome = "failed"
            raise
        finally:
            metrics.active.dec()
            metrics.requests.labels(outcome).inc()
