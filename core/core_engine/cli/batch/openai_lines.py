"""A line of OpenAI's batch files: a request to one of the server's routes, and the server's answer to it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from core_engine import EngineError, RequestError, RequestOutput
from core_engine.engine.request import Request
from core_engine.records import Record
from core_engine.server.answer import Answer
from core_engine.server.apis.chat_completions import ChatAnswer
from core_engine.server.apis.completions import CompletionAnswer
from core_engine.server.apis.pooling.answer import POOLING_ROUTES, PoolingAnswer
from core_engine.server.apis.protocol import ChatRequest, CompletionRequest
from core_engine.server.errors import ApiError, as_api_error, invalid_fields
from core_engine.server.service import Service

EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'

_FIELDS = ("custom_id", "method", "url", "body")
_ROUTES: Mapping[str, tuple[Any, Any]] = {
    "/v1/chat/completions": (ChatRequest, ChatAnswer),
    "/v1/completions": (CompletionRequest, CompletionAnswer),
    **POOLING_ROUTES,
}


class BatchLine:
    """It has a `result` once it is refused, or one of its requests has failed, or all have ended."""

    def __init__(self, record: Record, service: Service, first_uses: dict[str, int]) -> None:
        """`first_uses` has the line of each custom_id so far."""
        self.number = record.number
        self.requests: list[Request] = []
        self.result: dict[str, Any] | None = None
        self._custom_id = record.value.get("custom_id") if isinstance(record.value, dict) else None
        self._id = f"batch_req_{record.number}"
        try:
            self._answer = self._read(record, service, first_uses)
            with ExitStack() as cleanup:  # for its checks alone: a file is no queue that could be full
                self._answer.admit(cleanup)
            self.requests = self._answer.requests()
        except ValidationError as error:
            self._fail(invalid_fields(error))
        except (EngineError, ApiError) as error:
            self._fail(error)

    def take(self, number: int, outcome: RequestOutput | EngineError) -> None:
        """The end of `requests[number]`."""
        if isinstance(outcome, EngineError):
            return self._fail(outcome)
        self._answer.latest[number] = outcome
        if len(self._answer.latest) == len(self.requests):
            try:
                self._end(200, to_jsonable_python(self._answer.whole(), inf_nan_mode="null"))
            except (EngineError, ApiError) as error:
                self._fail(error)

    def _read(self, record: Record, service: Service, first_uses: dict[str, int]) -> Answer | PoolingAnswer:
        entry = record.value
        if record.problem:
            raise RequestError(record.problem)
        if not isinstance(entry, dict) or not isinstance(entry.get("body"), dict):
            raise RequestError(f"it must be like {EXAMPLE}")
        if unknown := [name for name in entry if name not in _FIELDS]:
            raise RequestError(f"it has the field {unknown[0]!r:.60} beside {', '.join(_FIELDS)}; move it into body")
        if not isinstance(self._custom_id, str) or not self._custom_id:
            raise RequestError("it needs a custom_id: a string that no other line has")
        if (first := first_uses.setdefault(self._custom_id, self.number)) != self.number:
            raise RequestError(f"line {first} has the same custom_id; give each line its own")
        if entry.get("method", "POST") != "POST":
            raise RequestError('its method must be "POST"')
        if (url := str(entry.get("url"))) not in _ROUTES:
            raise RequestError(f"its url must be one of {', '.join(_ROUTES)}")
        names = (*service.settings.model_names, *service.adapters.by_name)
        if (model := entry["body"].get("model")) and model not in names:
            remedy = "give that name to --served-model-name or --lora-modules, or leave it out"
            message = f"it asks for the model {model!r:.200}; {remedy}"
            raise ApiError(404, message, param="model", code="model_not_found")
        body_type, answer_type = _ROUTES[url]
        body = {name: value for name, value in entry["body"].items() if name not in ("stream", "stream_options")}
        answer: Answer | PoolingAnswer = answer_type(service, body_type.model_validate(body))
        return answer

    def _fail(self, error: Exception) -> None:
        failure = as_api_error(error)
        details = failure.body()["error"]
        self._end(
            failure.status, failure.body(), {"code": failure.code or details["type"], "message": details["message"]}
        )

    def _end(self, status: int, body: Any, error: dict[str, str] | None = None) -> None:
        response = {"status_code": status, "request_id": self._id, "body": body}
        self.result = {"line": self.number, "id": self._id, "custom_id": self._custom_id}
        self.result |= {"response": response, "error": error}
