"""Chooses a model's formats: those that the operator names, or else those that its chat template writes."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from core_engine.chat.events import CallEnd
from core_engine.chat.formats.description import (
    RESPONSE_TEMPLATE,
    CallFormat,
    ReasoningFormat,
    first_named,
    known,
    named,
)
from core_engine.chat.formats.markers import Markers
from core_engine.chat.formats.syntax import Syntax
from core_engine.chat.functions import Function
from core_engine.chat.parser import message_of
from core_engine.chat.replies import response_template
from core_engine.chat.replies.arguments import signatures_of
from core_engine.chat.replies.reader import FormatReader
from core_engine.chat.replies.splitter import Part, Splitter
from core_engine.chat.request import ChatSettings
from core_engine.chat.tools import takes_tools, writes_calls
from core_engine.contracts.errors import ConfigError, RequestError

Format = TypeVar("Format", ReasoningFormat, CallFormat)
Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]

_ARGUMENTS = {"text": "sample", "count": 2}
_PROPERTIES = {"text": {"type": "string", "description": "."}, "count": {"type": "integer", "description": "."}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_TOOL = {"type": "function", "function": {"name": "sample_tool", "description": ".", "parameters": _SCHEMA}}
_QUESTION = "A sample question"


@dataclass(frozen=True)
class ModelFormats:
    reasoning: ReasoningFormat
    reasons: bool
    """If not, `reasoning` is the usual one, which is read where a model writes it but is never offered."""
    calls: CallFormat | None
    response_template: dict[str, Any] | None
    """If there is one, it reads the replies that no grammar holds."""


class FormatChooser:
    def __init__(self, settings: ChatSettings, own_response_template: Any) -> None:
        """A name or a file that will not do is reported here, before any request."""
        self._own = own_response_template
        self._calls: tuple[CallFormat, ...] = ()
        self._reasoning: tuple[ReasoningFormat, ...] = ()
        self._response_template = None
        for kind, name in (("calls", settings.tool_call_parser), ("reasoning", settings.reasoning_parser)):
            if name == RESPONSE_TEMPLATE:
                if not self._own:
                    raise ConfigError(f"the parser {name!r} needs a response template, and this model has none")
                self._response_template = response_template.checked(self._own)
            elif name:
                formats = named(kind, name)
                self._calls, self._reasoning = self._calls or formats.calls, formats.reasoning or self._reasoning
                if formats.response_template:
                    self._response_template = response_template.checked(formats.response_template)

    def choose(self, template: str, render: Render) -> ModelFormats:
        """A grammar can follow a described format, so one that the template writes goes before a response template."""
        sample = _sample(render, template) if writes_calls(template) else None
        calls, own = None, self._response_template
        if self._calls:
            calls = _written(self._calls, sample) or _seen(self._calls, template) or self._calls[0]
        elif not own and not (calls := _written(known().calls, sample)) and not (own := _usable(self._own)):
            if sample is None and (takes_tools(template) or writes_calls(template)):
                calls = _seen(known().calls, template)
            if not calls and not takes_tools(template):
                calls = first_named("calls", "hermes")
        reasoning = _seen(self._reasoning or known().reasoning, template) or next(iter(self._reasoning), None)
        if not reasoning and (stated := own or _usable(self._own)):
            reasoning = response_template.reasoning_of(stated)
        usual = first_named("reasoning", "qwen3")
        return ModelFormats(reasoning or usual, reasoning is not None, calls, None if calls else own)


def _usable(template: Any) -> dict[str, Any] | None:
    """One that nobody asked for may be of a version that this transformers does not read."""
    try:
        return response_template.checked(template) if template else None
    except ConfigError:
        return None


def _seen(candidates: Iterable[Format], template: str) -> Format | None:
    return next((one for one in candidates if one.seen_in and all(text in template for text in one.seen_in)), None)


def _sample(render: Render, template: str) -> str | None:
    """A turn with one call, as the template writes it."""
    call = {"id": "sample123", "function": {"name": "sample_tool", "arguments": _ARGUMENTS}}
    asked: list[dict[str, Any]] = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "tool_calls": [call]}]
    try:
        return render(asked, [_TOOL] if takes_tools(template) else []).rpartition(_QUESTION)[2]
    except RequestError:
        return None


def _written(candidates: Iterable[CallFormat], sample: str | None) -> CallFormat | None:
    return next((one for one in candidates if _reads(one, sample)), None) if sample else None


def _reads(candidate: CallFormat, sample: str) -> bool:
    functions = {"sample_tool": Function.of(_TOOL)}
    syntax = Syntax(Markers(), first_named("reasoning", "qwen3"), candidate, tuple(functions))
    if not (head := syntax.first_head.search(sample)):
        return False
    # A format with no marker of its own must not be read out of the middle of another.
    if candidate.first_opener and "call" in sample[: head.start()].lower():
        return False
    reader = FormatReader(Splitter(syntax, Part.ANSWER), signatures_of(syntax, functions))
    events = reader.feed(sample[head.start() :], last=True)
    texts = [call["function"]["arguments"] for call in message_of(events).get("tool_calls", ())]
    return CallEnd(0, True) in events and json.loads(texts[0]) == _ARGUMENTS
