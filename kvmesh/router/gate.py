"""The door in front of both APIs: keys, the bound on requests, draining and stuck clients."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from kvmesh.access import Keys
from kvmesh.errors import Forbidden, Overloaded, Unauthenticated, Unavailable
from kvmesh.settings import FrontAccess, RouterSettings

_BODY_BYTES = 512 << 20  # of all the requests that are inside


class Ticket:
    """One request, from before its body is read until its last byte is written."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.timeout = timeout
        self.body_bytes = 0
        self.blocked: int | None = None  # seconds that the current write has waited

    def watching(self, write: Callable[[Any], Awaitable[None]]) -> Callable[[Any], Awaitable[None]]:
        """A timer for each token would cost more than the write does."""

        async def watched(message: Any) -> None:
            self.blocked = 0
            await write(message)
            self.blocked = None

        return watched


class Gate:
    def __init__(self, access: FrontAccess, settings: RouterSettings) -> None:
        self.draining = False
        self.tickets: set[Ticket] = set()
        self._api_keys = Keys(access.api_key, "--api-key")
        self._admin_keys = Keys(access.admin_key, "--admin-key")
        self._settings = settings
        self._body_bytes = 0

    def check_key(self, headers: Iterable[Any] | None) -> None:
        if self._api_keys and not self._api_keys.match(headers):
            raise Unauthenticated("the API key is missing or wrong; send it as a bearer token")

    def check_admin(self, headers: Iterable[Any] | None, reads_only: bool) -> None:
        """A router that is locked for callers must not be open to anyone who would stop it."""
        if self._admin_keys:
            if not self._admin_keys.match(headers):
                raise Unauthenticated("the admin key is missing or wrong; give --admin-key")
        elif self._api_keys and not reads_only:
            raise Forbidden("this router has an API key, so give it an --admin-key for this")
        else:
            self.check_key(headers)

    @asynccontextmanager
    async def enter(self) -> AsyncIterator[Ticket]:
        """Raises TimeoutError if the client stops reading."""
        if self.draining:
            raise Unavailable("the router is shutting down; retry")
        if len(self.tickets) >= self._settings.max_requests:
            raise Overloaded(f"the router holds {len(self.tickets)} requests; retry later")
        async with asyncio.timeout(None) as timeout:
            self.tickets.add(ticket := Ticket(timeout))
            try:
                yield ticket
            finally:
                self.tickets.remove(ticket)
                self._body_bytes -= ticket.body_bytes

    def count_body(self, ticket: Ticket, size: int) -> None:
        ticket.body_bytes += size
        self._body_bytes += size
        if self._body_bytes > _BODY_BYTES:
            raise Overloaded(f"the router holds {_BODY_BYTES >> 20} MiB of requests; retry later")

    async def drop_stuck_clients(self) -> None:
        while True:
            await asyncio.sleep(1)
            for ticket in self.tickets:
                if ticket.blocked is not None and not ticket.timeout.expired():
                    ticket.blocked += 1
                    if ticket.blocked > self._settings.unread_seconds:
                        ticket.timeout.reschedule(0)
