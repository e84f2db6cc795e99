"""JSON in and out, off the event loop.

A thread is not enough: the parser and the writer hold the GIL throughout a call. So each gets a little at a time.
"""

import codecs
import inspect
import re
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from core_engine.server import weights
from core_engine.server.errors import ApiError, invalid_fields
from core_engine.server.parsing import count_json, parse_json
from core_engine.server.settings import MAX_JSON_PARTS, MAX_JSON_VALUES
from core_engine.server.traffic import Exchange

_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_ITEMS_IN_A_CALL = 128
_LEVELS = 4
"""Down to a choice's lists of logprobs."""


class JsonRoute(APIRoute):
    """For an endpoint `(body, request)` that returns a `Response`. FastAPI would parse on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if (model := self.endpoint.__annotations__.get("body")) is None:
            return super().get_route_handler()
        is_coroutine = inspect.iscoroutinefunction(self.endpoint)

        async def handle(request: Request) -> Response:
            if not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise ApiError(400, "send the body as JSON, with the header 'Content-Type: application/json'")
            exchange: Exchange = request.scope["exchange"]
            body = await exchange.run(_parse, exchange, model)
            answer = self.endpoint(body, request) if is_coroutine else exchange.run(self.endpoint, body, request)
            response: Response = await answer
            return response

        return handle


def _parse(exchange: Exchange, model: type[BaseModel]) -> BaseModel:
    text, exchange.body = exchange.body, bytearray()
    if text.startswith(codecs.BOM_UTF8):
        del text[: len(codecs.BOM_UTF8)]
    values, parts = count_json(text)
    if values > MAX_JSON_VALUES or parts > MAX_JSON_PARTS:
        limits = f"{MAX_JSON_VALUES} values, or over {MAX_JSON_PARTS} arrays, objects and keys"
        raise ApiError(400, f"the body has over {limits}; send less in each request")
    exchange.memory.add(weights.of_json(len(text), values, parts), "send less in each request")
    try:
        given = parse_json(text, values + parts)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise invalid_fields(error) from None


def json_response(content: Any) -> Response:
    return Response(long_json(content), media_type="application/json")


def long_json(content: Any) -> bytes:
    """The same bytes as `to_json`."""
    return b"".join(_pieces(content, _LEVELS))


def _pieces(value: Any, levels: int) -> Iterator[bytes]:
    if levels and value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if number else b"{", to_json(str(key)))
            yield from _pieces(item, levels - 1)
        yield b"}"
    elif levels > 1 and value and isinstance(value, list) and isinstance(value[-1], dict):
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _pieces(item, levels - 1)
        yield b"]"
    elif isinstance(value, list) and len(value) > _ITEMS_IN_A_CALL:
        for start in range(0, len(value), _ITEMS_IN_A_CALL):
            yield (b"," if start else b"[") + to_json(value[start : start + _ITEMS_IN_A_CALL])[1:-1]
        yield b"]"
    else:
        yield to_json(value)
