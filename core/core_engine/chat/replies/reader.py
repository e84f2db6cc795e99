"""Reads a reply in one of the described formats."""

import json
from collections.abc import Mapping

from core_engine.chat.events import CallArguments, CallEnd, CallStart, Event, Text, new_call_id
from core_engine.chat.formats.syntax import Pattern, adds_only_blanks, compiled
from core_engine.chat.replies.arguments import ArgumentReader, Signature
from core_engine.chat.replies.cursor import Cursor, Malformed, Reading
from core_engine.chat.replies.splitter import Part, Splitter


class FormatReader:
    def __init__(self, splitter: Splitter, signatures: Mapping[str, Signature]) -> None:
        self._splitter = splitter
        self._syntax = splitter.syntax
        self._signatures = signatures
        self._events: list[Event] = []
        self._cursor = Cursor()
        self._calls: Reading[None] | None = None
        self._count = 0
        self._arguments: list[str] = []

    def feed(self, marked: str, *, last: bool) -> list[Event]:
        events: list[Event] = []
        self._events = events
        splitter = self._splitter
        while True:
            if self._calls is None:
                events += splitter.feed(marked, last=last)
                if splitter.part is not Part.CALLS:
                    return events
                marked, splitter.unread = splitter.unread, ""
                self._cursor = Cursor()
                self._calls = self._read_calls()
            can_wait = not last and adds_only_blanks(self._cursor.rest, marked)
            self._cursor.add(marked, last=last)
            if can_wait or next(self._calls, True) is None:
                return events
            marked, self._calls = self._cursor.rest, None

    def _read_calls(self) -> Reading[None]:
        """From an opener to where the splitter goes on."""
        syntax, cursor, splitter = self._syntax, self._cursor, self._splitter
        assert syntax.calls
        if (head := (yield from cursor.take(syntax.first_head))) is None:
            splitter.part, splitter.fresh, splitter.trims = Part.ANSWER, False, False
            if not (yield from self._cut_off(syntax.first_head)):  # it only looked like a call
                first = yield from cursor.need(compiled("."))
                self._events.append(Text(splitter.space + syntax.markers.spelled(first[0])))
            return
        while head:
            if (yield from self._read_call(head["name"])):
                head = yield from cursor.take(syntax.next_head)
                continue
            try:  # the rest of a broken call is no text
                head = yield from cursor.until(syntax.head, lambda _: None)
            except Malformed:
                head = None
        after = compiled(rf"\s*+{syntax.markers.regex(syntax.calls.after)}")
        if not (yield from self._cut_off(syntax.next_head)) and not (yield from cursor.take(after)):
            yield from self._cut_off(after)
        splitter.enter(Part.ANSWER)

    def _cut_off(self, markup: Pattern) -> Reading[bool]:
        """Whether the reply ends inside this markup, which is then dropped."""
        if self._cursor.ended and markup.match(self._cursor.rest, partial=True):
            return bool((yield from self._cursor.take(compiled(".*"))))
        return False

    def _read_call(self, name: str) -> Reading[bool]:
        self._events.append(CallStart(self._count, new_call_id(), name))
        self._arguments = []
        try:
            yield from ArgumentReader(self._signatures[name], self._cursor, self._give).read()
            json.loads("".join(self._arguments) + "}")
        except (Malformed, ValueError, RecursionError):
            complete = False
        else:
            complete = True
            self._give("}")
        self._events.append(CallEnd(self._count, complete))
        self._count += 1
        return complete

    def _give(self, text: str) -> None:
        self._arguments.append(text)
        self._events.append(CallArguments(self._count, text))
