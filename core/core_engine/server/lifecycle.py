"""From listening to the exit: SIGTERM drains, and an engine that has failed for good takes the server down."""

import asyncio
import logging
import math
import socket
import time
from types import FrameType

import uvicorn

from core_engine.engine.async_llm import AsyncLLM
from core_engine.server.app import build_app
from core_engine.server.connections import KEEP_ALIVE_SECONDS, Connection, Connections
from core_engine.server.settings import ServerSettings

logger = logging.getLogger(__name__)

TICKS_AFTER_FAILURE = 20
"""Tenths of a second for which /health reports a failed engine before the server exits."""
TICKS_BETWEEN_SWEEPS = 5
LAST_BYTES_SECONDS = 3
"""For clients to read the ends of their answers, once there are no more to write."""


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        app = build_app(llm, settings)
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_BYTES_SECONDS,
        )
        super().__init__(config)
        self.traffic = app.state.traffic
        self._engine, self._settings = llm.engine, settings
        self._connections = Connections(self._connection, settings.max_connections, settings.tls)
        self._accepting: list[asyncio.Task[None]] = []
        self._failed_ticks = 0
        self._is_sweeping = False
        self._drained_by = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting = [asyncio.create_task(self._connections.accept_from(one)) for one in sockets or ()]
        await asyncio.sleep(0)  # they listen before anyone is told so
        await super().startup([])
        name, scheme = self._settings.model_names[0], "https" if self._settings.tls else "http"
        for host, port, *_ in (listener.getsockname() for listener in sockets or ()):
            logger.info("serving %s at %s://%s:%d", name, scheme, f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_BETWEEN_SWEEPS == 0 or self._is_sweeping:
            self._is_sweeping = self._connections.drop_overdue()
        if self._engine.failure:
            self._failed_ticks += 1
        if not await super().on_tick(counter) and self._failed_ticks <= TICKS_AFTER_FAILURE:
            return False
        self.traffic.is_draining = True
        self._drained_by = min(self._drained_by, time.monotonic() + self._settings.shutdown_timeout)
        return not self.traffic.answers or self.force_exit or time.monotonic() >= self._drained_by

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.traffic.cut_off()
        for accepting in self._accepting:
            accepting.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains and the second does not. Unlike uvicorn's, neither is raised again afterwards."""
        self.force_exit = self.should_exit
        self.should_exit = True

    def _connection(self, client: socket.socket) -> Connection:
        timeout = self._settings.client_timeout
        return Connection(client, timeout, config=self.config, server_state=self.server_state, app_state={})
