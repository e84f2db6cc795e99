"""What Responses and Messages share: one reply to a conversation, written as named events."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator
from pydantic_core import to_json

from core_engine.chat.events import End, Event
from core_engine.chat.request import ChatRequest
from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.server.answer import MAX_TOKENS_ON_LOOP, Answer, Json
from core_engine.server.apis.protocol import refuse_misplaced
from core_engine.server.errors import ApiError
from core_engine.server.fields import Body, GenerationRequest, JsonObject

ONLY_TEXT = "this server reads only text, and images from a user or a tool"
HOSTED = "this server runs no tool itself, and knows no built-in one; turn it off in the client, or offer a function"

Content = str | list[Json]


class Settings(Body):
    """An object whose every key would change the answer."""

    model_config = ConfigDict(extra="forbid")


def of_type(what: str, known: Collection[str], remedy: str, default: Callable[[Json], str] | str = "") -> Any:
    """Refuses an object of another `type` by that name, and not with a complaint for each known one."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type") or (default(given) if callable(default) else default)
        if not kind:
            raise ValueError(f"the {what} needs a type: {', '.join(known)}")
        if not isinstance(kind, str) or kind not in known:
            raise ValueError(f"the {what} {kind!r:.60} is not supported: {remedy}")
        return {**given, "type": kind}

    return BeforeValidator(check)


def or_text(wrap: Callable[[str], Json]) -> Any:
    """For a list that may be given as a string."""

    def listed(given: Any) -> Any:
        if not isinstance(given, str | list):
            raise ValueError("give a string or a list; write any other value as JSON text")
        return [wrap(given)] if isinstance(given, str) else given

    return BeforeValidator(listed)


def function_tool(name: str, description: str | None, parameters: JsonObject | None, *, strict: bool) -> Json:
    """As Chat Completions has it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def image_part(url: str, detail: str | None = None) -> Json:
    """As Chat Completions has it."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def content_of(pieces: Sequence[str | Json]) -> Content:
    """From texts and image parts."""
    if len(texts := [piece for piece in pieces if isinstance(piece, str)]) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]


class Transcript:
    """Gathers a conversation's loose pieces into messages: an assistant's reasoning, text and calls make one."""

    def __init__(self, messages: list[Json] | None = None) -> None:
        self._messages = messages or []
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        """By a message's place and field. To join each as it comes would take quadratic time."""
        self._call_ids = {call["id"] for message in self._messages for call in message.get("tool_calls", ())}

    @property
    def messages(self) -> list[Json]:
        for (place, key), pieces in self._pieces.items():
            message = self._messages[place]
            message[key] = "\n".join(filter(None, [message.get(key), *pieces]))
        self._pieces.clear()
        return self._messages

    def say(self, role: str, text: Content) -> None:
        if role != "assistant" or not isinstance(text, str):
            self._messages.append({"role": role, "content": text})
        else:
            self._extend("content", text)

    def think(self, text: str) -> None:
        if text:
            self._extend("reasoning", text)

    def call(self, id: str, name: str, arguments: str | JsonObject) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)
        self._call_ids.add(id)

    def answer_call(self, id: str, text: Content, remedy: str) -> None:
        """The model would make an answer out of a result whose question it never saw."""
        if id not in self._call_ids:
            raise RequestError(
                f"a tool's result answers the call {id[:200]!r}, and none before it has that id; {remedy}"
            )
        self._messages.append({"role": "tool", "tool_call_id": id, "content": text})

    def _assistant(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _extend(self, key: str, text: str) -> None:
        self._assistant()
        self._pieces[len(self._messages) - 1, key].append(text)


class TurnRequest(GenerationRequest):
    n: Literal[1] = 1
    prompt_logprobs: None = None
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="after")
    def _refuse_what_was_meant_as_a_field(self) -> Self:
        refuse_misplaced(self)
        return self


class TurnAnswer(Answer):
    """An unstreamed answer is what the same events would have built."""

    _has_begun = False
    _tokens_read = 0

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def translate(self, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def built(self) -> Json: ...

    def prepare_turn(
        self,
        request: ChatRequest,
        structure: StructuredOutputs | None,
        max_tokens: int | None,
        *,
        must_fit: bool,
        **sampling: Any,
    ) -> tuple[list[list[int]], SamplingParams]:
        """Unless `max_tokens` must fit after the prompt, the model's length may end the reply first."""
        service, body = self.service, self._request
        params = service.sampling_params(body, max_tokens=max_tokens, structured_outputs=structure, **sampling)
        turn = service.chat.prepare(request, params, salt=service.salt(body, self.key))
        self._parser = turn.parser()
        ids = self.chat_tokens(turn.prompt, max_tokens=max_tokens if must_fit else None, add_special_tokens=False)
        return [ids], turn.params

    def whole(self) -> Json:
        for _ in self._news():
            pass
        return self.built()

    def events(self, number: int) -> Iterator[bytes]:
        return map(self.encode, self._news())

    def is_slow(self, number: int) -> bool:
        """The first and the last events may repeat much of the request."""
        result = self.latest[0]
        unread = len(result.outputs[0].token_ids) - self._tokens_read
        return not self._has_begun or result.finished or unread > MAX_TOKENS_ON_LOOP

    def last_events(self, error: ApiError | None) -> Iterator[bytes]:
        return map(self.encode, self.fail(error) if error else ())

    def encode(self, event: Json) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event))

    def _news(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()
        result = self.latest[0]
        if result.outputs[0].finish_reason and not result.finished:
            return
        self._tokens_read = len(result.outputs[0].token_ids)
        for event in self._parser.feed(result.outputs[0]):
            if isinstance(event, End) and event.reason == "abort":
                raise EngineError("the request was aborted")
            yield from self.translate(event)
