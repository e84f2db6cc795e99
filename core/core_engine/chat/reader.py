"""Splits a reply into reasoning, content and tool calls as it arrives. How it is cut into pieces never matters."""

import json
import re
import secrets
import string
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from core_engine.chat.tools import CallFormat

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
"""A step of the parse, which yields whenever it needs more text."""

THINK, END_THINK = "<think>", "</think>"
JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
MISTRAL_HEAD = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """As in a streamed chunk: only a call's first entry has its id and name."""


class Reader:
    def __init__(
        self, *, thinking: bool | None, call_format: CallFormat | None = None, tool_names: Collection[str] = ()
    ) -> None:
        """`thinking`: whether the reply begins inside a think block, or None if it may open one itself."""
        self.num_calls = 0
        self.in_arguments = False
        self._tool_names = tool_names
        self._unread = ""
        self._ended = False
        self._delta = Delta()
        self._reader = self._read(thinking, call_format)

    def feed(self, text: str, *, last: bool) -> Delta:
        self._unread += text
        self._ended = last
        self._delta = Delta()
        next(self._reader, None)
        return self._delta

    def _read(self, thinking: bool | None, calls: CallFormat | None) -> Reading[None]:
        if thinking or (thinking is None and (yield from self._skip_marker(THINK))):
            self._take((yield from self._pass_over()))
            self._take((yield from self._copy_until(END_THINK, "reasoning")))
            self._take((yield from self._pass_over()))
        if calls and calls.opener:
            while start := (yield from self._copy_until(calls.opener, "content")):
                if not (yield from self._read_calls(start, calls)):
                    self._delta.content += self._take(start)
        elif calls:
            yield from self._read_calls(0, calls)
        while True:
            self._delta.content += self._take(len(self._unread))
            yield

    def _read_calls(self, start: int, calls: CallFormat) -> Reading[bool]:
        if not (yield from self._read_call((yield from self._pass_over("[", start)), calls)):
            return False
        while (yield from self._read_call((yield from self._pass_over(",;")), calls)):
            pass
        yield from self._skip_marker(calls.closer)
        self._take((yield from self._pass_over()))
        return True

    def _read_call(self, start: int, calls: CallFormat) -> Reading[bool]:
        """Reads one call to a known tool, or returns False having consumed nothing."""
        is_json = self._unread.startswith("{", start)
        if not is_json and not (calls.bare_names and self._unread[start : start + 1].isidentifier()):
            return False
        whole, scanned = _Brackets(), start
        while True:
            head = (JSON_HEAD if is_json else MISTRAL_HEAD).match(self._unread, start)
            if head and head[1] in self._tool_names:
                self._take(head.end())
                self._begin_call(head[1])
                yield from self._finish_brackets(_Brackets(), are_arguments=True)
                if is_json:
                    yield from self._finish_brackets(_Brackets(depth=1), are_arguments=False)
                return True
            scanned += whole.scan(self._unread[scanned:])
            if whole.closed:
                return self._read_whole_call(start, scanned)
            if self._ended:
                return False
            yield

    def _read_whole_call(self, start: int, end: int) -> bool:
        """A call whose name does not come first cannot be sent until it is complete."""
        try:
            call = json.loads(self._unread[start:end])
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        if not isinstance(call.get("name"), str) or call["name"] not in self._tool_names or arguments is None:
            return False
        self._take(end)
        self._begin_call(call["name"])
        self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return True

    def _finish_brackets(self, brackets: "_Brackets", *, are_arguments: bool) -> Reading[None]:
        while True:
            text = self._take(brackets.scan(self._unread))
            if are_arguments and text:
                self._add_arguments(text)
                self.in_arguments = not brackets.closed
            if brackets.closed or self._ended:
                return
            yield

    def _begin_call(self, name: str) -> None:
        # Mistral's templates take back only ids of nine letters and digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        function = {"name": name, "arguments": ""}
        self._delta.tool_calls.append(
            {"index": self.num_calls, "id": call_id, "type": "function", "function": function}
        )
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._delta.tool_calls:
            self._delta.tool_calls.append({"index": self.num_calls - 1, "function": {"arguments": ""}})
        self._delta.tool_calls[-1]["function"]["arguments"] += text

    def _copy_until(self, marker: str, target: str) -> Reading[int]:
        """Sends on the text before a marker and its leading space. Returns where the marker ends, or 0 if none came."""
        while True:
            before, found, _ = self._unread.partition(marker)
            if not found and not self._ended:
                begun = max(size for size in range(len(marker)) if before.endswith(marker[:size]))
                before = before[: len(before) - begun]
            text = self._take(len(before.rstrip() if found or not self._ended else before))
            setattr(self._delta, target, getattr(self._delta, target) + text)
            if found or self._ended:
                return self._unread.index(marker) + len(marker) if found else 0
            yield

    def _skip_marker(self, marker: str) -> Reading[bool]:
        start = yield from self._pass_over()
        while not self._unread.startswith(marker, start):
            if self._ended or not marker.startswith(self._unread[start:]):
                return False
            yield
        self._take(start + len(marker))
        return True

    def _pass_over(self, characters: str = "", start: int = 0) -> Reading[int]:
        """The position of the first character from `start` that is neither white space nor one of these."""
        while not (rest := self._unread[start:].lstrip(string.whitespace + characters)) and not self._ended:
            yield
        return len(self._unread) - len(rest)

    def _take(self, size: int) -> str:
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken


@dataclass
class _Brackets:
    """Finds the end of a JSON object that arrives in pieces."""

    depth: int = 0
    in_string: bool = False
    escaped: bool = False
    closed: bool = False

    def scan(self, text: str) -> int:
        """How much of the text belongs to the object."""
        for position, character in enumerate(text):
            if self.escaped:
                self.escaped = False
            elif self.in_string:
                self.escaped, self.in_string = character == "\\", character != '"'
            elif character == '"':
                self.in_string = True
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                if self.depth == 0:
                    self.closed = True
                    return position + 1
        return len(text)
