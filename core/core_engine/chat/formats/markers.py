"""Tells a marker that is a token from text that only spells it, and turns a format's patterns into regexes and Lark.

In *marked* text each such token is one lone surrogate, which no decoded text can hold.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

_FIRST = 0xD800
ANY_MARKER = "\ud800-\udfff"
_SPLIT = re.compile(r"(\{(?:name|id|index|key|is_string)\})")
_LOOSE_SPACE = re.compile(r"\s*\n\s*|(?<=[,:;]) +|\A\s+|\s+\Z")
"""White space that a model may leave out."""
_FIELDS = {"id": "[A-Za-z0-9]{9}", "index": "[0-9]{1,4}"}


class Token(NamedTuple):
    spelling: str
    id: int
    special: bool


@dataclass(frozen=True)
class Markers:
    tokens: tuple[Token, ...] = ()

    @classmethod
    def among(cls, added_tokens: dict[int, Any], patterns: Iterable[str]) -> "Markers":
        """The added tokens that the patterns hold. Words and runs of spaces are ordinary vocabulary."""
        text = "\0".join(patterns)
        found = [Token(one.content, id, one.special) for id, one in added_tokens.items() if one.content in text]
        markup = [token for token in found if re.fullmatch(r"[^\w\s]\S*\w\S*[^\w\s]|<\|\S+\|>", token.spelling)]
        return cls(tuple(sorted(markup, key=lambda token: -len(token.spelling))))

    @cached_property
    def by_id(self) -> dict[int, str]:
        return {token.id: chr(_FIRST + number) for number, token in enumerate(self.tokens)}

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {_FIRST + number: token.spelling for number, token in enumerate(self.tokens)}

    def marked(self, pattern: str) -> str:
        for code, spelling in self._spellings.items():
            pattern = pattern.replace(spelling, chr(code))
        return pattern

    def spelled(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def pieces(self, marked: str) -> list[str | int]:
        """Runs of text, and the ids between them."""
        runs = filter(None, re.split(f"([{ANY_MARKER}])", marked))
        return [self.tokens[ord(run[0]) - _FIRST].id if ord(run[0]) in self._spellings else run for run in runs]

    def regex(self, pattern: str, **fields: str) -> str:
        """For marked text. White space at the end is left to what follows, so that a match never waits for more."""

        def written(part: str) -> str:
            field = (_FIELDS | fields).get(part[1:-1]) if part[0] == "{" else None
            return f"(?:{field})" if field else re.escape(part)

        return "".join(self._parts(pattern.rstrip(), written, lambda _: r"\s*+"))

    def lark(self, pattern: str, **fields: str) -> str:
        """`fields` are Lark too. It needs the terminal NEWLINES."""
        fields = {name: f"/{regex}/" for name, regex in _FIELDS.items()} | fields

        def written(part: str) -> str:
            return fields[part[1:-1]] if part[0] == "{" and part[1:-1] in fields else self.literal(part)

        return " ".join(self._parts(pattern, written, lambda space: "NEWLINES?" if "\n" in space else '" "?'))

    def literal(self, marked: str) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else quoted(piece) for piece in self.pieces(marked))

    def _parts(self, pattern: str, written: Callable[[str], str], loose: Callable[[str], str]) -> Iterator[str]:
        for number, run in enumerate(re.split(f"({_LOOSE_SPACE.pattern})", self.marked(pattern))):
            yield from [loose(run)] if number % 2 else map(written, filter(None, _SPLIT.split(run)))


def tight(marked: str) -> str:
    """Without the white space that a grammar may do without."""
    return _LOOSE_SPACE.sub("", marked)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(list(patterns) or ['(?!)'])})"
