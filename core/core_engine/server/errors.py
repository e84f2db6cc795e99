"""Every failure, in OpenAI's error shape."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from core_engine.contracts.errors import EngineError, NotFiniteError, RequestError

logger = logging.getLogger(__name__)

MAX_MESSAGE_CHARACTERS = 2000
MAX_LISTED_PROBLEMS = 1000


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self)[:MAX_MESSAGE_CHARACTERS]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case NotFiniteError():
            return ApiError(500, str(error), code="not_finite")
        case RequestError():
            return ApiError(400, str(error))
        case EngineError():  # a worker's stack follows the first line, and the engine has logged it
            cause, has_more, _ = str(error).partition("\n")
            return ApiError(503, cause + "; the server's log has the details" * bool(has_more))
        case RequestValidationError():
            return _described([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()])
        case HTTPException(status_code=404):
            routes = "/v1/chat/completions, /v1/completions, /v1/responses and /v1/messages"
            pooling = "/v1/embeddings, /v1/rerank, /score and /classify"
            served = f"a model generates at {routes}, or pools at {pooling}"
            remedy = "The base URL ends in /v1 for OpenAI's clients, and not for Anthropic's"
            return ApiError(404, f"there is no such route; {served}. {remedy}")
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
    logger.error("a request failed unexpectedly", exc_info=error)
    return ApiError(500, "an internal error; the server's log has the details")


def busy(message: str) -> ApiError:
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})


def shutting_down() -> ApiError:
    headers = {"Retry-After": "1", "Connection": "close"}
    return ApiError(503, "the server is shutting down; send the request again", code="shutting_down", headers=headers)


def invalid_fields(error: ValidationError) -> ApiError:
    if error.error_count() > MAX_LISTED_PROBLEMS:  # pydantic describes all of them or none
        return ApiError(400, f"the body has {error.error_count()} invalid fields; /openapi.json has the right ones")
    return _described(error.errors()[:5])


def _described(problems: list[Any]) -> ApiError:
    places = [[str(part) for part in problem["loc"]] for problem in problems]
    lines = [
        f"{'.'.join(place) or 'body'}: {problem['msg'].removeprefix('Value error, ')}"
        for place, problem in zip(places, problems, strict=True)
    ]
    return ApiError(400, "; ".join(lines), param=places[0][0][:100] if places[0] else None)
