"""What a line of the input asks for, and the line that answers it."""

import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from core_engine import AsyncLLM, ConfigError, EngineError, RequestError, RequestOutput, SamplingParams
from core_engine.chat import request as chat
from core_engine.engine.prompts import PROMPT_KEYS
from core_engine.engine.request import Request
from core_engine.records import Record, decode, read_records
from core_engine.server.apis.protocol import ChatRequest, CompletionRequest
from core_engine.server.foreign_fields import OTHER_NAMES, UNSUPPORTED, is_thinking_switch
from core_engine.spelling import misspelt

_SOURCES = ("prompt", "prompt_token_ids", "messages")
_SAMPLING = frozenset(field.name for field in fields(SamplingParams))
_CHAT = frozenset(("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"))
_PLAIN = _SAMPLING | _CHAT | {*_SOURCES, *PROMPT_KEYS}
_LABELS = frozenset(("model", "user", "request_id", "stream", "stream_options"))
_COLUMNS = frozenset(
    [
        *("audio", "choice", "documents", "format", "generation_prompt", "instructions", "max_length", "options"),
        *("parameters", "schema"),
    ]
)
"""Fields that the server refuses, and that on a line are far more often a data set's."""
_SERVER = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *UNSUPPORTED, *OTHER_NAMES}
_SERVER -= _PLAIN | _LABELS | _COLUMNS
_MISTYPED = sorted({*_SAMPLING, *_CHAT, "cache_salt", *(name for name in _SERVER if "_" in name)})
"""The parameters that a field of the user's own must not nearly spell."""
_OTHER_SPELLINGS = {
    "max_tokens": {"max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict"},
    **{ours: {theirs for theirs in OTHER_NAMES if OTHER_NAMES[theirs] == ours} for ours in OTHER_NAMES.values()},
    "structured_outputs": {
        *("response_format", "grammar", "json_schema"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    },
}
"""The server's fields that replace a flag."""
_ROUTES = {"/chat/completions": "messages", "/completions": "prompt"}
_WRITTEN = ("line", "run", "error", "prompt", "text", "finish_reason", "prompt_tokens", "outputs", "prompt_logprobs")


def read_input(name: str, example: str = '{"prompt": "..."}') -> list[Record]:
    try:
        records = read_records(decode(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if not records:
        raise RequestError(f"{name} is empty; write one {example} on each line")
    if len(records) > 1 and all(record.problem for record in records):
        raise RequestError(
            f"{name} has no line of JSON: {records[0].problem}; CSV and plain text are not read, so write one "
            f"{example} on each line"
        )
    return records


def result_line(record: Record, outcome: RequestOutput | EngineError) -> dict[str, Any]:
    line = {"line": record.number, **_own_fields(record.value)}
    if isinstance(outcome, EngineError):
        return line | {"error": str(outcome)}
    line |= {
        "prompt": outcome.prompt,
        "text": outcome.outputs[0].text,
        "finish_reason": outcome.outputs[0].finish_reason,
        "prompt_tokens": len(outcome.prompt_token_ids),
        "outputs": [asdict(output) for output in outcome.outputs],
    }
    if outcome.prompt_logprobs is not None:
        line["prompt_logprobs"] = asdict(outcome)["prompt_logprobs"]
    return line


@dataclass
class LineReader:
    llm: AsyncLLM
    flags: Mapping[str, Any]

    def request(self, record: Record) -> Request | RequestError:
        try:
            if record.problem:
                raise RequestError(record.problem)
            entry = {"prompt": record.value} if isinstance(record.value, str) else record.value
            if not isinstance(entry, dict):
                raise RequestError('it must be an object, such as {"prompt": "..."}')
            return self._batch_entry(entry) if _is_batch_entry(entry) else self._plain_entry(entry)
        except RequestError as error:
            return error

    def _plain_entry(self, entry: dict[str, Any]) -> Request:
        for name in sorted(entry.keys() - _PLAIN - _SERVER):
            if meant := _meant(name):
                raise RequestError(f"there is no parameter {name!r}; did you mean {meant!r}? If it is yours, rename it")
        given = {name: value for name, value in entry.items() if value is not None and name in _PLAIN | _SERVER}
        if len(given.keys() & _SOURCES) != 1:
            raise RequestError('it must have one of "prompt", "prompt_token_ids" or "messages"')
        given |= {name: value for name, value in entry.items() if is_thinking_switch(name, value)}
        if foreign := given.keys() - _PLAIN:
            try:
                return self._as_the_server_would(
                    {"prompt" if n == "prompt_token_ids" else n: v for n, v in given.items()}
                )
            except RequestError as error:
                is_named = re.split("[ :.]", str(error))[0] in foreign
                raise RequestError(f"{error}. If it is yours, rename it" if is_named else str(error)) from None

        engine = self.llm.engine
        params = engine.sampling_defaults.params(**{**self.flags, **{n: given[n] for n in given.keys() & _SAMPLING}})
        prompt = {name: given[name] for name in given.keys() & PROMPT_KEYS}
        options = {name: given[name] for name in given.keys() & _CHAT}
        if "messages" in given:
            if "multi_modal_data" in given:
                raise RequestError('multi_modal_data goes with "prompt"; in "messages", images are parts of content')
            truncating, salt = params.truncate_prompt_tokens is not None, str(given.get("cache_salt", ""))
            turn = engine.chat.prepare(chat.ChatRequest(messages=given["messages"], **options), params, or_unread=True)
            prompt, params = (
                prompt | engine.prompts.from_chat(turn.prompt, truncating=truncating, salt=salt),
                turn.params,
            )
        elif options:
            raise RequestError(f'{min(options)} needs "messages" in place of a prompt')
        return engine.prepare(prompt, params)

    def _batch_entry(self, entry: dict[str, Any]) -> Request:
        url, body = entry.get("url"), entry["body"]
        if url is not None and _ROUTES.get(str(url).removeprefix("/v1")) not in body:
            raise RequestError(f"its url must be {' or '.join(f'/v1{u} with {n}' for u, n in _ROUTES.items())}")
        if misplaced := sorted(name for name in entry.keys() & (_PLAIN | _SERVER) if entry[name] is not None):
            raise RequestError(f"{misplaced[0]} belongs inside body. If it is yours, rename it")
        return self._as_the_server_would({name: value for name, value in body.items() if value is not None})

    def _as_the_server_would(self, body: dict[str, Any]) -> Request:
        from core_engine.server.apis.chat_completions import ChatAnswer
        from core_engine.server.apis.completions import CompletionAnswer
        from core_engine.server.errors import ApiError, invalid_fields

        if body.get("echo"):
            raise RequestError("echo is not supported here: the result has the prompt, and prompt_logprobs if asked")
        flags = {name: value for name, value in self.flags.items() if not body.keys() & _OTHER_SPELLINGS.get(name, ())}
        body = {**flags, **body, "stream": False, "model": None}
        is_constrained = body.keys() & {"structured_outputs", *_OTHER_SPELLINGS["structured_outputs"]}
        if "messages" in body and body.get("tool_choice", "auto") == "auto" and not is_constrained:
            body["tool_choice"] = "none"  # the same prompt; calls are not parsed here, so their format may be unknown
        try:
            if "messages" in body:
                requests = ChatAnswer(self._service, ChatRequest.model_validate(body)).requests()
            else:
                requests = CompletionAnswer(self._service, CompletionRequest.model_validate(body)).requests()
        except ValidationError as error:
            raise RequestError(str(invalid_fields(error)).removeprefix("body: ")) from None
        except ApiError as error:
            raise RequestError(str(error)) from None
        if len(requests) > 1:
            raise RequestError(f"it has {len(requests)} prompts; give each a line of its own")
        text = body.get("prompt")
        if "messages" in body:
            text = self._service.vocabulary.detokenizer.decode(requests[0].prompt_token_ids, False)
        elif isinstance(text, list):
            text = text[0]
        return replace(requests[0], prompt=text if isinstance(text, str) else None)

    @cached_property
    def _service(self) -> Any:
        from core_engine.server.service import Service
        from core_engine.server.settings import ServerSettings

        return Service(self.llm, ServerSettings(model_names=(self.llm.engine.model.source,)))


@lru_cache(1024)  # every line has the same fields
def _meant(name: str) -> str | None:
    return misspelt(name, _MISTYPED)


def _is_batch_entry(entry: Mapping[str, Any]) -> bool:
    """In OpenAI's batch format."""
    return isinstance(entry.get("body"), dict) and not entry.keys() & _SOURCES


def _own_fields(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {}
    ours = {"method", "url", "body"} if _is_batch_entry(entry) else _PLAIN | _SERVER
    own = {}
    for name, value in entry.items():
        if name not in ours:
            shown = name
            while shown in _WRITTEN or (shown != name and shown in entry):
                shown = f"input_{shown}"
            own[shown] = value
    return own
