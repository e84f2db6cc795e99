"""A reply as a message's blocks, the events that build them, and this API's errors."""

from collections.abc import Iterator

from pydantic_core import from_json

from core_engine.chat.events import CallArguments, CallEnd, CallStart, End, Event, Reasoning, Text
from core_engine.config.sampling import SamplingParams
from core_engine.server.answer import Json
from core_engine.server.apis.messages.request import NO_THREADS, MessagesRequest, signature
from core_engine.server.apis.turn import TurnAnswer
from core_engine.server.errors import ApiError
from core_engine.server.service import Service

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
"""By a block's type: that of its deltas, and their field."""


def messages_error(error: ApiError) -> Json:
    details = error.body()["error"]
    # Clients compact the conversation when they read these words.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = "api_error" if error.status >= 500 else details["type"]
    coded = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": lead + details["message"], **coded}}


class MessagesAnswer(TurnAnswer):
    id_prefix = "msg_"

    def __init__(self, service: Service, body: MessagesRequest) -> None:
        super().__init__(service, body)
        self.body = body
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[Json] = []
        self._index = -1
        self._block: Json | None = None
        self._pieces: list[str] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        body = self.body
        return self.prepare_turn(
            body.chat_request(), body.structure(), body.max_tokens, must_fit=False, **body.budget()
        )

    def built(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": self._content, **self._ending, "usage": self._usage()}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.built() | {"usage": self._usage() | {"output_tokens": 0}}}

    def translate(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                yield from self._continue({"type": "thinking", "thinking": "", "signature": ""})
                yield from self._add(text)
            case Text(text):
                yield from self._continue({"type": "text", "text": ""})
                yield from self._add(text)
            case CallStart(id=id, name=name):
                yield from self._continue({"type": "tool_use", "id": id, "name": name, "input": {}})
            case CallArguments(text=text):
                yield from self._add(text)
            case CallEnd(complete=complete):
                yield from self._close(keep=complete)
            case End():
                yield from self._close()
                stop = event.stop if event.reason == "stop" and isinstance(event.stop, str) else None
                self._ending = {"stop_reason": self._reason(event.reason, stop), "stop_sequence": stop}
                yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
                yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield messages_error(error)

    def _continue(self, block: Json) -> Iterator[Json]:
        if self._block is None or self._block["type"] != block["type"]:
            yield from self._close()
            self._block, self._pieces, self._index = block, [], self._index + 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _add(self, text: str) -> Iterator[Json]:
        assert self._block is not None
        self._pieces.append(text)
        kind, field = _DELTAS[self._block["type"]]
        if not (field == "thinking" and self._omits_thinking):
            yield self._delta({"type": kind, field: text})

    def _close(self, *, keep: bool = True) -> Iterator[Json]:
        """A call that was cut off has no input to give, and an unstreamed message leaves it out."""
        block, text, self._block = self._block, "".join(self._pieces), None
        if block is None:
            return
        if block["type"] == "thinking":
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            self._content.append(block := block | {"thinking": shown, "signature": signature(omitted)})
            yield self._delta({"type": "signature_delta", "signature": block["signature"]})
        elif block["type"] == "text":
            self._content.append(block | {"text": text})
        elif keep and not self.body.stream:
            self._content.append(block | {"input": from_json(text or "{}", allow_inf_nan=False)})
        yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _reason(self, reason: str, stop: str | None) -> str:
        if reason == "length":
            return "max_tokens" if self.usage().completion >= self.body.max_tokens else "model_context_window_exceeded"
        return "tool_use" if reason == "tool_calls" else "stop_sequence" if stop else "end_turn"

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }
