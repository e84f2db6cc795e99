"""From listening to the exit: SIGTERM drains, and an engine that fails takes the server down."""

import logging
import socket
from types import FrameType

import uvicorn

from core_engine.engine.async_llm import AsyncLLM
from core_engine.server.app import build_app
from core_engine.server.settings import ServerSettings

logger = logging.getLogger(__name__)

TICKS_AFTER_FAILURE = 20
"""Tenths of a second for which /health reports a failed engine before the server exits."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep a connection idle, so that it is not closed as they reuse it."""


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            build_app(llm, settings),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        config.load()
        config.ssl = settings.tls
        super().__init__(config)
        self._engine = llm.engine
        self._name = settings.model_names[0]
        self._failed_ticks = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (listener.getsockname() for listener in sockets or ()):
            scheme = "https" if self.config.ssl else "http"
            logger.info("serving %s at %s://%s:%d", self._name, scheme, f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        if self._engine.failure:
            self._failed_ticks += 1
        return await super().on_tick(counter) or self._failed_ticks > TICKS_AFTER_FAILURE

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains and the second does not. Unlike uvicorn's, neither is raised again afterwards."""
        self.force_exit = self.should_exit
        self.should_exit = True
