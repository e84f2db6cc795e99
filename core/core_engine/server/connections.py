"""Time limits on clients, and a cap on their connections.

uvicorn times only a connection that is silent between requests, and its cap refuses the newcomers instead of those
that hold the places.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep a connection idle, so that it is not closed as they reuse it."""
SLOWEST_BYTES_PER_SECOND = 16 * 2**10
"""A request that comes at this pace may take as long as it needs."""
GRACE_SECONDS = 0.1
"""No connection gives way until it has been quiet so long. Its request may be on the way."""
BACKLOG = 2048
_DROPPED_AT_ONCE = 64
_ACCEPTED_AT_ONCE = 32


class Connection(H11Protocol):
    def __init__(self, client: socket.socket, timeout: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self.client_socket, self._timeout = client, timeout
        self.last_heard = self._last_read = time.monotonic()
        self._request_due = self.last_heard + timeout
        self._unsent = 0

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        earned = self._request_due + len(data) / SLOWEST_BYTES_PER_SECOND
        self._request_due = min(earned, self.last_heard + self._timeout)
        super().data_received(data)

    def resume_writing(self) -> None:
        self._last_read = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self.last_heard = time.monotonic()
        self._request_due = self.last_heard + KEEP_ALIVE_SECONDS + self._timeout
        super().on_response_complete()

    @property
    def is_owed_nothing(self) -> bool:
        """Whether the next move is the client's: a handshake, headers or a body."""
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self._unsent_bytes()

    def has_unread_bytes(self) -> bool:
        """After a pause of the event loop, a connection may seem quiet though its request has come."""
        try:
            return bool(self.client_socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def is_overdue(self, now: float) -> bool:
        if not (unsent := self._unsent_bytes()) or unsent != self._unsent:
            self._unsent, self._last_read = unsent, now
        return now > self._last_read + self._timeout or (now > self._request_due and self.is_owed_nothing)

    def drop(self) -> None:
        """By its socket, since one that is still shaking hands has no transport."""
        with suppress(OSError):
            self.client_socket.shutdown(socket.SHUT_RDWR)

    def _unsent_bytes(self) -> int:
        if not self.transport or (self.scheme == "https" and self.transport.is_closing()):  # asyncio times that
            return 0
        return self.transport.get_write_buffer_size()


class Connections:
    """Accepts them itself, so that TLS handshakes count too, and so that it never runs out of descriptors."""

    def __init__(self, make: Callable[[socket.socket], Connection], most: int, tls: ssl.SSLContext | None) -> None:
        self._make, self._most, self._tls = make, most, tls
        self._open: set[Connection] = set()
        self._openings: set[asyncio.Task[None]] = set()

    async def accept_from(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(BACKLOG)
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                logger.warning("a connection could not be accepted: %s", error)
                await asyncio.sleep(GRACE_SECONDS)
                continue
            self._open.add(connection := self._make(client))
            self._openings.add(opening := asyncio.create_task(self._begin(connection)))
            opening.add_done_callback(self._openings.discard)
            while len(self._open) > self._most:
                await self._make_room()
            if len(self._openings) >= _ACCEPTED_AT_ONCE:
                await asyncio.sleep(0)

    def drop_overdue(self) -> bool:
        """Whether more are left. Clients that are dropped together come back together, and would hold up the loop."""
        self._forget_closed()
        now = time.monotonic()
        overdue = [connection for connection in self._open if connection.is_overdue(now)]
        for connection in overdue[:_DROPPED_AT_ONCE]:
            connection.drop()
        return len(overdue) > _DROPPED_AT_ONCE

    async def _begin(self, connection: Connection) -> None:
        with suppress(OSError):  # a handshake that fails closes its socket
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: connection, connection.client_socket, ssl=self._tls)

    async def _make_room(self) -> None:
        """Those that have kept the server waiting longest give way, several at once since the search is long."""
        self._forget_closed()
        if len(self._open) <= self._most:
            return
        before = time.monotonic() - GRACE_SECONDS
        quiet = [one for one in self._open if one.last_heard < before and one.is_owed_nothing]
        silent = (one for one in sorted(quiet, key=attrgetter("last_heard")) if not one.has_unread_bytes())
        for connection in islice(silent, 1 + self._most // 64):
            connection.drop()
        await asyncio.sleep(0.001 if quiet else GRACE_SECONDS / 4)

    def _forget_closed(self) -> None:
        self._open = {connection for connection in self._open if connection.client_socket.fileno() >= 0}
