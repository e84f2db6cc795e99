"""Finds which part of a reply is being written. The engine and the parser both follow a reply with this."""

from dataclasses import dataclass
from enum import Enum, auto

from core_engine.chat.events import Reasoning, Text
from core_engine.chat.formats.syntax import Syntax, adds_only_blanks


class Part(Enum):
    START = auto()
    """Nothing but white space so far, and the model may open its reasoning."""
    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()


@dataclass(slots=True)
class Splitter:
    """Takes marked text. It stops at `Part.CALLS`, with `unread` beginning at the opener. A copy goes its own way."""

    syntax: Syntax
    part: Part
    fresh: bool = True
    """Nothing of this part has been given out."""
    trims: bool = False
    """White space at the start of this part belongs to the markup before it."""
    plain_answer: bool = False
    """Once the answer has begun it has no calls, as when a grammar holds it."""
    unread: str = ""
    space: str = ""
    """What was trimmed before the opener."""

    def feed(self, text: str, *, last: bool = False) -> list[Reasoning | Text]:
        can_wait = not last and adds_only_blanks(self.unread, text)
        self.unread += text
        found: list[Reasoning | Text] = []
        while not can_wait and self.unread and self.part is not Part.CALLS and self._step(found, last):
            pass
        return found

    def enter(self, part: Part, skipped: int = 0) -> None:
        self.part, self.fresh, self.trims, self.unread = part, True, True, self.unread[skipped:]

    def _step(self, found: list[Reasoning | Text], last: bool) -> bool:
        """Says whether there may be more to read."""
        syntax = self.syntax
        if self.trims:
            self.unread = self.unread.lstrip()
        start = len(self.unread) - len(self.unread.lstrip())
        if self.part is Part.START:
            if (match := syntax.reasoning_open.match(self.unread, start, partial=not last)) is None:
                self.part = Part.ANSWER
            elif not match.partial:
                self.enter(Part.REASONING, match.end())
            return self.part is not Part.START

        is_first = self.fresh and self.part is Part.ANSWER
        match = syntax.first_markup.match(self.unread, start, partial=not last) if is_first else None
        markup = syntax.reasoning_end if self.part is Part.REASONING else syntax.markup
        match = match or markup.search(self.unread, partial=not last)
        while match and not match.partial and match["opener"] and not self._opens_calls(match.start(), start):
            match = markup.search(self.unread, match.start() + 1, partial=not last)
        if not match or match.partial:
            end = match.start() if match else len(self.unread)
            may_trim = not last and (syntax.calls or self.part is Part.REASONING)
            self._give(found, len(self.unread[:end].rstrip()) if may_trim else end)
            return False

        rest = self.unread[match.start() if match["opener"] else match.end() :]
        is_trimmed = match["opener"] or self.part is Part.REASONING
        self._give(found, len(self.unread[: match.start()].rstrip()) if is_trimmed else match.start())
        self.space, self.unread = self.unread[: len(self.unread) - len(rest)], rest
        may_reason = match.lastgroup == "then" and not self.plain_answer  # each of Harmony's messages may be reasoning
        self.enter(Part.CALLS if match["opener"] else Part.START if may_reason else Part.ANSWER)
        return True

    def _opens_calls(self, position: int, start: int) -> bool:
        if self.plain_answer and self.part is Part.ANSWER and not (self.fresh and position == start):
            return False
        return self.syntax.first_head.match(self.unread, position, partial=True) is not None

    def _give(self, found: list[Reasoning | Text], size: int) -> None:
        if text := self.syntax.markers.spelled(self.unread[:size]):
            found.append(Reasoning(text) if self.part is Part.REASONING else Text(text))
            self.unread, self.fresh, self.trims = self.unread[size:], self.fresh and text.isspace(), False
