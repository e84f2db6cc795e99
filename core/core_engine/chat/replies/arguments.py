"""Reads a call's arguments, in any of the syntaxes, and gives them out as JSON."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from core_engine.chat.formats.markers import ANY_MARKER, any_of
from core_engine.chat.formats.syntax import Pattern, Syntax, compiled, compiled_apart
from core_engine.chat.functions import Function
from core_engine.chat.lazy import lazy
from core_engine.chat.replies.cursor import Cursor, Malformed, Reading

MAX_DEPTH = 128
SMALL_SCHEMA_CHARACTERS = 2000
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}

_OBJECT, _ARRAY, _COMMA, _COLON = (compiled(rf"\s*{mark}") for mark in (r"\{", r"\[", ",", ":"))
_OBJECT_END, _ARRAY_END = compiled(r"\s*\}"), compiled(r"\s*\]")
_SCALAR = compiled(rf"\s*(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|{'|'.join(CONSTANTS)})(?=[^\w.+-])")
_BARE_KEY = compiled(rf"\s*+([^:,{{}}{ANY_MARKER}]+)(?=:)")
_QUOTE = compiled(r"""\s*(['"])""")
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u(?![dD][89a-fA-F]){_HEX}{{4}}|x{_HEX}{{2}}"
    rf"|U(?:000{_HEX}|0010){_HEX}{{4}}|[^uxU])"
)
_IN_QUOTES = {quote: compiled(f"{quote}|{_ESCAPE}") for quote in "'\""}
_IN_JSON_STRING = compiled(r'"|\\.')
# No JSON has these outside its strings, so one that lacks a brace ends at the markup that follows it.
_IN_JSON = compiled(rf"""["{{}}]|(?P<foreign>[^\w\s\[\],:.+-]|[{ANY_MARKER}])""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "/": "/", "\\": "\\", "'": "'", '"': '"'}


@dataclass(frozen=True)
class Signature:
    """A function, as a format spells its calls."""

    syntax: Syntax
    function: Function

    @lazy
    def key(self) -> Pattern:
        """From the end of one argument to the value of the next."""
        calls, markers = self.syntax.calls, self.syntax.markers
        assert calls
        usual = rf"[^\n<>{ANY_MARKER}]+?" if calls.values == "raw" else r"[^\n=:,(){}]+?"
        listed = self.function.keys if calls.argument else ()
        odd = [re.escape(key) for key in sorted(listed, key=len, reverse=True) if not re.fullmatch(usual, key)]
        fields = {"key": f"(?P<key>{any_of([*odd, usual])})", "is_string": "(?P<is_string>true|false)"}
        lead = markers.regex(calls.argument.partition("{value}")[0], **fields)
        return (compiled_apart if odd else compiled)(rf"\s*+(?:{markers.regex(calls.separator)})?\s*+{lead}")


def signatures_of(syntax: Syntax, functions: Mapping[str, Function]) -> dict[str, Signature]:
    """Large schemas are read now, and not on the event loop. Small ones wait for their call, as most get none."""
    signatures = {name: Signature(syntax, function) for name, function in functions.items()}
    for one in signatures.values():
        if syntax.calls and len(one.function.parameters) > SMALL_SCHEMA_CHARACTERS:
            one.function.read_ahead(types=syntax.calls.values == "raw")
            _ = one.key
    return signatures


class ArgumentReader:
    def __init__(self, signature: Signature, cursor: Cursor, give: Callable[[str], None]) -> None:
        syntax, self._function, self._key = signature.syntax, signature.function, signature.key
        assert syntax.calls
        self._syntax, self._format, self._cursor, self._give = syntax, syntax.calls, cursor, give
        markers = syntax.markers
        lead, _, end = self._format.argument.partition("{value}")
        # Beside a raw value, white space is the value's but for exactly what the format has there.
        self._padding = compiled(re.escape(lead[len(lead.rstrip()) :]))
        self._raw_end = compiled(re.escape(markers.marked(end.rstrip())))
        self._end = compiled(markers.regex(end))
        quote = re.escape(markers.marked(self._format.quote))
        self._quote, self._opening_quote = compiled(quote), compiled(rf"\s*{any_of([quote] if quote else [])}")

    def read(self) -> Reading[None]:
        """Up to the end of the call. It gives out all but the last brace, which would make a broken call look whole."""
        cursor = self._cursor
        self._give("{")
        if self._format.values == "json":
            yield from self._json()
            yield from cursor.need(self._syntax.tail)
            return
        separator = ""
        while not (yield from cursor.take(self._syntax.tail)):
            lead = yield from cursor.need(self._key)
            key = self._syntax.markers.spelled(lead["key"])
            self._give(f"{separator}{_dumps(key)}: ")
            separator = ", "
            if self._format.values != "raw":
                yield from self._value(0)
                yield from cursor.need(self._end)
            elif stated := lead.groupdict().get("is_string"):
                yield from self._raw(key, {"string"} if stated == "true" else None)
            else:
                yield from self._raw(key, self._function.types_of(key))

    def _json(self) -> Reading[None]:
        yield from self._cursor.need(_OBJECT)
        depth = 1
        while True:
            mark = yield from self._cursor.until(_IN_JSON, self._give)
            if mark["foreign"]:
                self._cursor.put_back(mark)
                raise Malformed
            if not (depth := depth + (mark[0] == "{") - (mark[0] == "}")):
                return
            self._give(mark[0])
            while mark[0] not in "{}":
                mark = yield from self._cursor.until(_IN_JSON_STRING, self._verbatim)
                self._verbatim(mark[0])
                if mark[0] == '"':
                    break

    def _raw(self, key: str, types: set[str] | None) -> Reading[None]:
        """The text says nothing of its type, so the schema does."""
        yield from self._cursor.take(self._padding)
        if types == {"string"}:
            self._give('"')
            yield from self._cursor.until(self._raw_end, self._in_string)
            self._give('"')
        else:
            pieces: list[str] = []
            yield from self._cursor.until(self._raw_end, pieces.append)
            text = self._syntax.markers.spelled("".join(pieces))
            other = _other_than_string(text)
            is_other = other and not (types and "string" in types and not self._function.takes(key, other))
            self._give(other if is_other else _dumps(text))

    def _value(self, depth: int) -> Reading[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise Malformed
        if (yield from self._string()):
            return
        if (yield from cursor.take(_OBJECT)):
            yield from self._members(depth, "{}")
        elif (yield from cursor.take(_ARRAY)):
            yield from self._members(depth, "[]")
        else:
            word = (yield from cursor.need(_SCALAR))[1]
            self._give(_dumps(CONSTANTS[word]) if word in CONSTANTS else word)

    def _members(self, depth: int, brackets: str) -> Reading[None]:
        cursor, is_first = self._cursor, True
        self._give(brackets[0])
        while not (yield from cursor.take(_OBJECT_END if brackets == "{}" else _ARRAY_END)):
            if not is_first:
                yield from cursor.need(_COMMA)
                self._give(", ")
            is_first = False
            if brackets == "{}":
                if not (yield from self._string()):
                    self._give(_dumps((yield from cursor.need(_BARE_KEY))[1]))
                yield from cursor.need(_COLON)
                self._give(": ")
            yield from self._value(depth + 1)
        self._give(brackets[1])

    def _string(self) -> Reading[bool]:
        cursor = self._cursor
        if (yield from cursor.take(self._opening_quote)):
            self._give('"')
            yield from cursor.until(self._quote, self._in_string)
        elif self._format.values == "python" and (quote := (yield from cursor.take(_QUOTE))):
            self._give('"')
            while (mark := (yield from cursor.until(_IN_QUOTES[quote[1]], self._in_string))[0]) != quote[1]:
                self._in_string(_unescaped(mark))
        else:
            return False
        self._give('"')
        return True

    def _verbatim(self, text: str) -> None:
        """A marker within a string is text."""
        self._give(re.sub(f"[{ANY_MARKER}]", lambda found: _dumps(self._syntax.markers.spelled(found[0]))[1:-1], text))

    def _in_string(self, text: str) -> None:
        self._give(_dumps(self._syntax.markers.spelled(text))[1:-1])


def _unescaped(escape: str) -> str:
    if escape[1] == "u":
        return str(json.loads(f'"{escape}"'))
    if escape[1] in "xU":
        code = int(escape[2:], 16)
        return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= code <= 0xDFFF else chr(code)
    return _ESCAPED.get(escape[1], escape)


def _other_than_string(text: str) -> str:
    """As JSON, or empty if it can only be a string. Templates write other values as JSON or as Python does."""
    for parse in (json.loads, _python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return "" if isinstance(value, str) else written.encode().decode()  # a lone surrogate raises
    return ""


def _python(text: str) -> Any:
    if text not in CONSTANTS and not text.startswith(("[", "{")):
        raise ValueError
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
