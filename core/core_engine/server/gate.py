"""What every request passes through: the check of its sender, its body, the client hanging up, and the log."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core_engine.server.access import Access
from core_engine.server.errors import ApiError, as_api_error, shutting_down
from core_engine.server.settings import ServerSettings
from core_engine.server.traffic import Exchange, Traffic

logger = logging.getLogger(__name__)

OPEN_PATHS = ("/health", "/ready")
POLLED_PATHS = (*OPEN_PATHS, "/metrics")
"""Answered however full the server is, and while it drains. Their bodies are never read."""
PIECE_BYTES = 256 * 2**10


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        traffic: Traffic,
        error_response: Callable[[str, Exception], Response],
        max_body_bytes: int,
    ) -> None:
        self._max_body_bytes = max_body_bytes
        self._app = app
        self._access = Access(settings)
        self._traffic = traffic
        self._error_response = error_response
        self._root_path = settings.root_path
        self._log_requests = settings.log_requests
        self._client_timeout = settings.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"] = Exchange()
        if scope["path"].startswith(f"{self._root_path}/"):  # here, so that access and routes go by the same path
            scope["path"] = scope["path"].removeprefix(self._root_path)
        receive, send = partial(_receive_and_note, exchange, receive), partial(_send_in_pieces, exchange, send)
        try:
            with exchange.cleanup:
                await self._admit_and_answer(scope, receive, send)
        except ClientDisconnect:
            exchange.ending += " (the connection ended)"
        except asyncio.CancelledError:  # the task ends here anyway, and uvicorn would log a traceback
            exchange.ending += " (cut off by the shutdown)"
            await self._fail(scope, receive, send, shutting_down())
        except Exception as error:
            await self._fail(scope, receive, send, as_api_error(error))
            error.__traceback__ = None  # its frames hold the request in a cycle
        finally:
            exchange.body, exchange.last_events = bytearray(), None  # an idle connection keeps its last scope
            if self._log_requests and not (scope["path"] in POLLED_PATHS and exchange.status == 200):
                summary = f"{exchange.status or '-'} {time.monotonic() - exchange.arrival_time:.3f}s{exchange.note}"
                logger.info("%s %s %s", scope["method"], quote(scope["path"][:200]), summary + exchange.ending)

    async def _admit_and_answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, path = scope["exchange"], scope["path"]
        key = 0 if path in OPEN_PATHS else self._access.identify(path, Headers(scope=scope))
        if path in POLLED_PATHS:
            return await self._app(scope, receive, send)
        self._traffic.open(exchange, key)
        await _read_body(exchange, Request(scope, receive), self._max_body_bytes)
        silence: asyncio.Queue[Message] = asyncio.Queue()
        with self._traffic.answering(key, lambda: asyncio.ensure_future(self._app(scope, silence.get, send))) as answer:
            disconnect: asyncio.Future[Any] = asyncio.ensure_future(receive())  # nothing else can follow the body
            exchange.cleanup.callback(disconnect.cancel)
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and not exchange.answered:  # a whole answer also ends in a disconnect
                raise ClientDisconnect
            await answer

    async def _fail(self, scope: Scope, receive: Receive, send: Send, error: ApiError) -> None:
        exchange = scope["exchange"]
        exchange.body = bytearray()  # the budget no longer counts it
        with suppress(asyncio.CancelledError):  # a client that reads nothing holds up no exit
            if exchange.status is None:
                if not exchange.body_is_read and _closes_after_answer(scope):
                    send = partial(_send_and_linger, self._client_timeout, receive, send)
                await self._error_response(scope["path"], error)(scope, receive, send)
            elif exchange.last_events and not exchange.answered:
                await send({"type": "http.response.body", "body": b"".join(exchange.last_events(error))})


async def _receive_and_note(exchange: Exchange, receive: Receive) -> Message:
    message = await receive()
    exchange.body_is_read = not message.get("more_body")
    return message


async def _send_in_pieces(exchange: Exchange, send: Send, message: Message) -> None:
    """A long answer then stays within its reservation until the client has read it, and the loop copies little."""
    exchange.status = message.get("status", exchange.status)
    if len(body := message.get("body", b"")) > PIECE_BYTES:
        *starts, last = range(0, len(body), PIECE_BYTES)
        for start in starts:
            await send({**message, "body": body[start : start + PIECE_BYTES], "more_body": True})
            await asyncio.sleep(0)
        message = {**message, "body": body[last:]}
    await send(message)
    exchange.answered = "body" in message and not message.get("more_body")


def _closes_after_answer(scope: Scope) -> bool:
    return scope["http_version"] == "1.0" or "close" in Headers(scope=scope).get("connection", "").lower()


async def _send_and_linger(seconds: float, receive: Receive, send: Send, message: Message) -> None:
    """Closing on unread bytes resets the connection, and a client that is still writing would never see the answer."""
    if "body" not in message:
        return await send(message)
    await send({**message, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while (await receive()).get("more_body"):
                pass
    await send({**message, "body": b""})


async def _read_body(exchange: Exchange, request: Request, limit: int) -> None:
    """It is weighed as it comes, so that a length that is only announced takes nobody's room."""
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            exchange.body_bytes += len(chunk)
            if exchange.body_bytes > limit:
                break
            exchange.memory.add(len(chunk), "send less in each request")
            exchange.body += chunk
        else:
            return
    raise ApiError(413, f"the body is larger than the limit of {limit} bytes; send less in each request")
