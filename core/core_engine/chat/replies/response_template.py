"""Reads a reply by a checkpoint's response template, with transformers' parser. No grammar follows from one."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from core_engine.chat.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text, new_call_id
from core_engine.chat.formats.description import ReasoningFormat
from core_engine.chat.formats.markers import Markers, any_of
from core_engine.chat.formats.syntax import compiled
from core_engine.chat.functions import Function
from core_engine.contracts.errors import ConfigError, RequestError

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_GUARD = "\udfff"
"""Goes inside text that only spells a marker."""


def checked(template: Any) -> dict[str, Any]:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, prefix="")
    except (ValueError, TypeError) as error:
        raise ConfigError(f"the response template cannot be used: {error}") from error
    return dict(template)


def markup_of(template: Mapping[str, Any] | None) -> str:
    """A text that holds each of its markers."""
    return json.dumps(template or {}, ensure_ascii=False).replace("\\", "")


def reasoning_of(template: Mapping[str, Any]) -> ReasoningFormat | None:
    """So that stops, budgets and grammars know where the reasoning is, if plain text marks it."""

    def plain(field: Mapping[str, Any], key: str) -> str:
        if isinstance(field.get(key), str):
            return str(field[key])
        pattern = field.get(f"{key}_pattern", "").replace(r"\s*", "")
        return re.sub(r"\\(.)", r"\1", pattern) if re.fullmatch(r"(?:\\\W|[^\\.|?*+()\[{^$])+", pattern) else ""

    for field in filter(None, map(template["fields"].get, _REASONING_FIELDS)):
        if plain(field, "open").strip() and plain(field, "close").strip():
            return ReasoningFormat(open=plain(field, "open"), close=plain(field, "close"))
    return None


class TemplateReader:
    def __init__(
        self, template: dict[str, Any], begun: str, markers: Markers, functions: Mapping[str, Function]
    ) -> None:
        """`begun` is the part of the reply that the prompt holds."""
        from transformers.utils.chat_parsing import ResponseParser

        # The end of the turn is not in the text, and a reply may be cut off anywhere.
        fields = {name: field | {"optional": True} for name, field in template["fields"].items()}
        if not functions:
            fields.pop("tool_calls", None)
        tools: Any = [{"name": one.name, "parameters": json.loads(one.parameters)} for one in functions.values()]
        self._parser = ResponseParser(template | {"fields": fields}, prefix=begun, tools=tools)
        self._markers, self._functions = markers, functions
        self._spelling = compiled(any_of(re.escape(token.spelling) for token in markers.tokens))
        self._held = ""
        self._space: dict[type, str] = {}
        self._count = 0

    def feed(self, marked: str, *, last: bool) -> list[Event]:
        text = self._spelling.sub(lambda found: found[0][0] + _GUARD + found[0][1:], self._held + marked)
        begun = None if last else self._spelling.search(text, partial=True)
        end = begun.start() if begun else len(text)
        text, self._held = text[:end], text[end:]
        found: list[dict[str, Any]] = []
        try:
            found += self._parser.feed(self._markers.spelled(text))
        except (ValueError, KeyError, RecursionError) as error:
            raise RequestError(f"the reply does not fit the response template: {error!a:.300}; sample again") from None
        with suppress(ValueError, KeyError, RecursionError):  # it ended inside a call, of which nothing is given out
            found += self._parser.finalize()[1] if last else []
        return [event for one in found for event in self._events(one)]

    def _events(self, found: dict[str, Any]) -> Iterator[Event]:
        if found["type"] == "region_chunk" and found["field"] in ("content", *_REASONING_FIELDS):
            kind = Text if found["field"] == "content" else Reasoning
            text = found["text"].replace(_GUARD, "")
            text = self._space[kind] + text if kind in self._space else text.lstrip()
            if text:  # white space waits for more text, so that none stands at either end
                self._space[kind] = text[len(text.rstrip()) :]
            if text.strip():
                yield kind(text.rstrip())
        elif found["type"] == "region_close" and found["field"] == "tool_calls":
            for call in found["value"] if isinstance(found["value"], list) else [found["value"]]:
                yield from self._call(call.get("function", call) if isinstance(call, dict) else call)

    def _call(self, function: Any) -> Iterator[Event]:
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in self._functions:
            raise RequestError(f"the model called {name!a:.100}, which is not among the tools; sample again")
        if not isinstance(arguments := function.get("arguments", {}), dict):
            raise RequestError(f"the model called {name!r} with arguments that are no object; sample again")
        yield CallStart(self._count, new_call_id(), name)
        yield CallArguments(self._count, json.dumps(arguments, ensure_ascii=False).replace(_GUARD, ""))
        yield CallEnd(self._count, True)
        self._count += 1
