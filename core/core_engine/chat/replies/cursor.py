"""A place in text that is still arriving."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

from core_engine.chat.formats.syntax import Pattern

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
"""A step of a parse, which yields whenever it needs more text."""
Match: TypeAlias = regex.Match[str]


class Malformed(Exception):
    """What the model wrote is no call, or the reply ended inside one."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0

    @property
    def rest(self) -> str:
        return self._text[self._position :]

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._position, self.ended = self.rest + text, 0, last

    def take(self, pattern: Pattern) -> Reading[Match | None]:
        """Consumes the pattern if it comes next. It must not be one that more text could make longer."""
        while (match := pattern.match(self._text, self._position, partial=not self.ended)) and match.partial:
            yield
        if match:
            self._position = match.end()
        return match

    def need(self, pattern: Pattern) -> Reading[Match]:
        if (match := (yield from self.take(pattern))) is None:
            raise Malformed
        return match

    def until(self, pattern: Pattern, give: Callable[[str], object]) -> Reading[Match]:
        """Gives out the text before the pattern as it comes, and consumes both."""
        while True:
            match = pattern.search(self._text, self._position, partial=not self.ended)
            end = match.start() if match else len(self._text)
            if end > self._position:
                give(self._text[self._position : end])
            if match and not match.partial:
                self._position = match.end()
                return match
            self._position = end
            if self.ended:
                raise Malformed
            yield

    def put_back(self, match: Match) -> None:
        """The one that was consumed last."""
        self._position = match.start()
