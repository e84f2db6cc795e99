"""From the engine's growing output to events."""

from collections.abc import Callable, Sequence
from typing import Protocol

from core_engine.chat.events import CallArguments, CallEnd, CallStart, End, Event, Reasoning, Text
from core_engine.chat.grammar import StrictCalls
from core_engine.chat.reader import Reader
from core_engine.contracts.errors import RequestError


class Output(Protocol):
    """The engine's `CompletionOutput`."""

    @property
    def text(self) -> str: ...
    @property
    def token_ids(self) -> Sequence[int]: ...
    @property
    def finish_reason(self) -> str | None: ...
    @property
    def stop_reason(self) -> int | str | None: ...


class ReplyParser:
    """Follows one completion."""

    def __init__(self, reader: Reader, strict: StrictCalls | None, several: bool, count: Callable[[str], int]) -> None:
        self.reasoning_tokens = 0
        self._reader, self._strict, self._several, self._count = reader, strict, several, count
        self._read = 0
        self._open: int | None = None

    def feed(self, output: Output) -> list[Event]:
        """Takes all of the output so far, and gives the events that are new. It may raise `RequestError`."""
        reader = self._reader
        delta = reader.feed(output.text[self._read :], last=output.finish_reason is not None)
        self._read = len(output.text)
        if reader.in_arguments and output.stop_reason is not None:
            raise RequestError(f"the stop {output.stop_reason!r:.60} cut the JSON of a tool call short; leave it out")
        events: list[Event] = []
        if delta.reasoning:
            self.reasoning_tokens += self._count(delta.reasoning)
            events.append(Reasoning(delta.reasoning))
        if delta.content:
            events.append(Text(delta.content))
        calls = [call for call in delta.tool_calls if self._several or call["index"] == 0]
        for call in calls:
            if "id" in call:
                events += [] if self._open is None else [CallEnd(self._open, True)]
                self._open = call["index"]
                events.append(CallStart(call["index"], call["id"], call["function"]["name"]))
            if call["function"]["arguments"]:
                events.append(CallArguments(call["index"], call["function"]["arguments"]))
        if self._strict:
            self._strict.add(id(self), calls)
            if output.finish_reason == "stop":
                self._strict.check(id(self))
        if self._open is not None and (output.finish_reason or not reader.in_arguments):
            events.append(CallEnd(self._open, not reader.in_arguments))
            self._open = None
        if reason := output.finish_reason:
            reason = "tool_calls" if reason == "stop" and reader.num_calls else reason
            events.append(End(reason, output.stop_reason, self.reasoning_tokens))
        return events
