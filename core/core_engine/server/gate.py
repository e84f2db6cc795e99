"""What every request passes through: the check of its sender, the body's limits, the client hanging up, and the log."""

import asyncio
import codecs
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core_engine.server.access import Access
from core_engine.server.errors import ApiError
from core_engine.server.settings import ServerSettings

logger = logging.getLogger(__name__)


@dataclass
class Exchange:
    """One request's lifetime. However it ends, `cleanup` runs and one line is logged."""

    cleanup: ExitStack = field(default_factory=ExitStack)
    key: int = 0
    status: int | None = None
    answered: bool = False
    note: str = ""


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        error_response: Callable[[str, Exception], Response],
        max_body_bytes: int,
    ) -> None:
        self._max_body_bytes = max_body_bytes
        self._app = app
        self._access = Access(settings)
        self._error_response = error_response
        self._root_path = settings.root_path
        self._log_requests = settings.log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"] = Exchange()
        started = time.monotonic()
        if scope["path"].startswith(f"{self._root_path}/"):  # here, so that access and routes go by the same path
            scope["path"] = scope["path"].removeprefix(self._root_path)

        async def send_and_record(message: Message) -> None:
            exchange.status = message.get("status", exchange.status)
            exchange.answered = "body" in message and not message.get("more_body")
            await send(message)

        try:
            with exchange.cleanup:
                if scope["path"] == "/health":  # open to anyone, so its body is never read into memory
                    await self._app(scope, receive, send_and_record)
                else:
                    exchange.key = self._access.identify(scope["path"], Headers(scope=scope))
                    body = await _read_body(Request(scope, receive), self._max_body_bytes)
                    await self._answer_until_disconnect(scope, body, receive, send_and_record)
        except ClientDisconnect:
            exchange.note += " (the client hung up)"
        except asyncio.CancelledError:  # the task ends here anyway, and uvicorn would log a traceback
            exchange.note += " (cut off by the shutdown)"
        except Exception as error:
            if exchange.status is not None:
                raise
            await self._error_response(scope["path"], error)(scope, receive, send_and_record)
        finally:
            polled = scope["path"] in ("/health", "/metrics") and exchange.status == 200
            if self._log_requests and not polled:
                summary = f"{exchange.status or '-'} {time.monotonic() - started:.3f}s{exchange.note}"
                logger.info("%s %s %s", scope["method"], quote(scope["path"][:200]), summary)

    async def _answer_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        answer = asyncio.ensure_future(self._app(scope, unread.get, send))
        disconnect = asyncio.ensure_future(receive())  # nothing else can follow the body
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and not scope["exchange"].answered:  # a whole answer also ends in a disconnect
                raise ClientDisconnect
            await answer
        finally:
            answer.cancel()
            disconnect.cancel()


async def _read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"the body is larger than the limit of {limit} bytes; send less in each request")


class StrictJsonRequest(Request):
    async def json(self) -> Any:
        """Unlike the standard library's, this parser refuses NaN, half characters and over 200 levels of nesting."""
        try:
            return pydantic_core.from_json((await self.body()).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from error


class StrictJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(StrictJsonRequest(request.scope, request.receive))

        return handle_strictly
