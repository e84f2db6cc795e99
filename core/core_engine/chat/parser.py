"""From the engine's growing output to events."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Protocol

from core_engine.chat.events import CallArguments, CallEnd, CallStart, End, Event, Reasoning, ReplyNotes, Text
from core_engine.chat.formats.markers import Markers
from core_engine.chat.functions import Function
from core_engine.contracts.errors import RequestError


class Output(Protocol):
    """The engine's `CompletionOutput`."""

    @property
    def text(self) -> str: ...
    @property
    def finish_reason(self) -> str | None: ...
    @property
    def stop_reason(self) -> int | str | None: ...
    @property
    def notes(self) -> ReplyNotes | None: ...


class Reader(Protocol):
    def feed(self, marked: str, *, last: bool) -> list[Event]: ...


class ReplyParser:
    """Follows one completion."""

    def __init__(self, reader: Reader, markers: Markers, functions: Mapping[str, Function], *, several: bool) -> None:
        self.reasoning_tokens = 0
        self._reader, self._markers, self._functions, self._several = reader, markers, functions, several
        self._characters_read = self._markers_read = 0
        self._call: CallStart | None = None
        self._arguments: list[str] = []
        self._has_ended = False

    def feed(self, output: Output) -> list[Event]:
        """Takes all of the output so far, and gives the events that are new. It may raise `RequestError`."""
        if self._has_ended:
            return []
        notes, reason = output.notes or ReplyNotes(), output.finish_reason
        if notes.cut_short and reason:
            raise RequestError(
                f"the stop {output.stop_reason!r:.60} cut the structured output short; leave it out, as the output "
                "ends by itself"
            )
        self.reasoning_tokens, self._has_ended = notes.reasoning_tokens, reason is not None
        found = self._reader.feed(self._new_text(output.text, notes), last=self._has_ended)
        events = _joined(event for event in found if self._several or not getattr(event, "index", 0))
        for event in events:
            self._check(event, output)
        if reason:
            reason = "tool_calls" if reason == "stop" and self._call else reason
            events.append(End(reason, output.stop_reason, self.reasoning_tokens))
        return events

    def _new_text(self, text: str, notes: ReplyNotes) -> str:
        pieces = []
        for start, end, token_id in notes.markers[self._markers_read :]:
            if end > len(text):  # held back, in case it begins a stop string
                text = text[:start]
                break
            pieces += [text[self._characters_read : start], self._markers.by_id[token_id]]
            self._characters_read, self._markers_read = end, self._markers_read + 1
        pieces.append(text[self._characters_read :])
        self._characters_read = max(self._characters_read, len(text))
        return "".join(pieces)

    def _check(self, event: Event, output: Output) -> None:
        """For what a grammar cannot see to, such as `uniqueItems`."""
        if isinstance(event, CallStart):
            self._call, self._arguments = event, []
        elif isinstance(event, CallArguments):
            self._arguments.append(event.text)
        elif isinstance(event, CallEnd) and self._call:
            if not event.complete and output.stop_reason is not None:
                raise RequestError(f"the stop {output.stop_reason!r:.60} cut a tool call short; leave it out")
            function = self._functions[self._call.name]
            is_judged = function.strict and (event.complete or output.finish_reason not in ("length", "abort"))
            if is_judged and (miss := function.miss("".join(self._arguments))):
                raise RequestError(
                    f"the model called the strict function {function.name!r} with arguments that do not fit: {miss}. "
                    "This cannot be enforced while they are written; ask for it in the prompt, or sample again"
                )


def _joined(events: Iterable[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        if kind in (Reasoning, Text):
            run = [kind("".join(event.text for event in run))]
        elif kind is CallArguments:
            run = [CallArguments(run[0].index, "".join(event.text for event in run))]
        joined += run
    return joined


def message_of(events: Iterable[Event]) -> dict[str, Any]:
    """The assistant's message, in the form that the next request takes it back in."""
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for event in events:
        match event:
            case Reasoning(text):
                message["reasoning"] = message.get("reasoning", "") + text
            case Text(text):
                message["content"] += text
            case CallStart(_, id, name):
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
                message.setdefault("tool_calls", []).append(call)
            case CallArguments(_, text):
                message["tool_calls"][-1]["function"]["arguments"] += text
    return message
