"""A reply as a response's items, and the events that build them."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from core_engine.chat.events import CallArguments, CallEnd, CallStart, End, Event, Reasoning, Text
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.server import weights
from core_engine.server.answer import Json
from core_engine.server.apis.responses.request import ItemReference, OutputItem, ResponsesRequest, qualified
from core_engine.server.apis.responses.store import ResponseStore, Stored
from core_engine.server.apis.turn import Transcript, TurnAnswer
from core_engine.server.errors import ApiError
from core_engine.server.parsing import count_json
from core_engine.server.service import Service
from core_engine.server.settings import MAX_MESSAGES

_AS_INPUT: TypeAdapter[OutputItem] = TypeAdapter(OutputItem)
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_GROWING = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
"""By an item's type: what its deltas are called."""
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"),
    *("text", "tool_choice", "tools", "user"),
}


class ResponsesAnswer(TurnAnswer):
    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesRequest, store: ResponseStore) -> None:
        super().__init__(service, body)
        self.body = body
        self._store = store
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._pieces: list[str] | None = None
        """Those of the last item, while it is open."""

    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        body = self.body
        if self._store.has(self.key, self.id):
            raise ApiError(400, f"the response {self.id!r} exists; choose another request_id", param="request_id")
        self._transcript = self._conversation()
        self._namespaces = {qualified(space.name, one.name): space.name for space, one in body.functions() if space}
        request = body.chat_request(self._transcript.messages)
        prompts, params = self.prepare_turn(request, body.structure(), body.max_output_tokens, must_fit=True)
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "instructions", "previous_response_id")),
            **body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": body.store and self._store.share > 0,
        }
        return prompts, params

    def _conversation(self) -> Transcript:
        transcript, outputs = Transcript(), {}
        if (previous := self.body.previous_response_id) is not None:
            transcript = Transcript(self._read(self._store.get(self.key, previous, "previous_response_id").messages))
        referred: set[str] = set()
        for item in self.body.input:
            if not isinstance(item, ItemReference):
                item.add_to(transcript)
                continue
            if item.id in referred:  # a short request would grow without bound
                raise RequestError(f"input refers to the item {item.id[:200]!r} twice; leave one out")
            referred.add(item.id)
            if (id := self.id_prefix + item.id.partition("_")[2].rpartition("_")[0]) not in outputs:
                outputs[id] = {
                    one["id"]: one for one in self._read(self._store.get(self.key, id, "input").response)["output"]
                }
            if item.id not in outputs[id]:
                raise ApiError(404, f"the response {id!r} has no item {item.id[:200]!r}", param="input")
            _AS_INPUT.validate_python(outputs[id][item.id]).add_to(transcript)
        if not transcript.messages and not self.body.instructions:
            raise ApiError(400, "input is empty; give text or a list of items", param="input")
        if len(transcript.messages) > MAX_MESSAGES:
            raise RequestError(f"the conversation has more than {MAX_MESSAGES} messages; begin a new one")
        return transcript

    def _read(self, stored: bytes) -> Any:
        self.memory.add(weights.of_json(len(stored), *count_json(stored)), "begin a new conversation")
        return from_json(stored)

    def encode(self, event: Json) -> bytes:
        return super().encode({**event, "sequence_number": next(self._numbers)})

    def built(self) -> Json:
        return self._response

    def begin(self) -> Iterator[Json]:
        yield self._about_response("created")
        yield self._about_response("in_progress")

    def translate(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                yield from self._continue("reasoning", summary=[], content=[])
                yield self._add(text)
            case Text(text):
                yield from self._continue("message", role="assistant", content=[])
                yield self._add(text)
            case CallStart(id=id, name=name):
                space = self._namespaces.get(name)
                names = {"name": name.removeprefix(f"{space}."), "namespace": space} if space else {"name": name}
                yield from self._open("function_call", call_id=id, arguments="", **names)
            case CallArguments(text=text):
                yield self._add(text)
            case CallEnd(complete=complete):
                yield from self._close("completed" if complete else "incomplete")
            case End():
                yield from self._end(event)

    def fail(self, error: ApiError) -> Iterator[Json]:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        details = error.body()["error"]
        yield from self._close("incomplete")
        self._response |= {"status": "failed", "error": {"code": code, "message": details["message"]}, "store": False}
        yield self._about_response("failed")
        # The SDKs raise only for an event that has `error`, and type it without.
        yield {**details, "type": "error", "error": details}

    def _continue(self, kind: str, **fields: object) -> Iterator[Json]:
        if self._pieces is None or self._output[-1]["type"] != kind:
            yield from self._open(kind, **fields)
            yield self._about_text("content_part.added", part=self._part(""))

    def _open(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self._close("completed")
        # An item's id names its response, so that a reference to it needs no index of its own.
        id = f"{_ID_PREFIXES[kind]}_{self.id.removeprefix(self.id_prefix)}_{len(self._output)}"
        self._output.append({"id": id, "type": kind, "status": "in_progress", **fields})
        self._pieces = []
        yield self._about_item("added")

    def _add(self, text: str) -> Json:
        assert self._pieces is not None
        self._pieces.append(text)
        return self._about_text(f"{_GROWING[self._output[-1]['type']]}.delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        if self._pieces is None:
            return
        item, text, self._pieces = self._output[-1], "".join(self._pieces), None
        if item["type"] == "function_call":
            item |= {"status": status, "arguments": text}
            yield self._about_text("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item |= {"status": status, "content": [self._part(text)]}
            yield self._about_text(f"{_GROWING[item['type']]}.done", text=text)
            yield self._about_text("content_part.done", part=self._part(text))
        yield self._about_item("done")

    def _end(self, end: End) -> Iterator[Json]:
        status, usage = "incomplete" if end.reason == "length" else "completed", self.usage()
        if status == "completed" and all(item["type"] == "reasoning" for item in self._output):
            yield from self._continue("message", role="assistant", content=[])  # agents wait for a message or a call
        yield from self._close(status)
        self._response |= {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
                "total_tokens": usage.prompt + usage.completion,
            },
        }
        if self._response["store"]:
            for item in self._output:
                if item["type"] != "function_call" or item["status"] == "completed":
                    _AS_INPUT.validate_python(item).add_to(self._transcript)
            stored = Stored(to_json(self._response), to_json(self._transcript.messages))
            self._response["store"] = self._store.put(self.key, self.id, stored)
        yield self._about_response(status)

    def _part(self, text: str) -> Json:
        if self._output[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _about_response(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response}

    def _about_item(self, name: str) -> Json:
        return {"type": f"response.output_item.{name}", "output_index": len(self._output) - 1, "item": self._output[-1]}

    def _about_text(self, name: str, /, **fields: object) -> Json:
        item = self._output[-1]
        event = {"type": f"response.{name}", "item_id": item["id"], "output_index": len(self._output) - 1, **fields}
        if item["type"] != "function_call":
            event["content_index"] = 0
        return event | {"logprobs": []} if name.startswith("output_text") else event
