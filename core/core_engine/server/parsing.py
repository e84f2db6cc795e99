"""Counts and parses JSON a little at a time, since the parser holds the GIL throughout a call."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from core_engine.server.settings import MAX_JSON_DEPTH

_SCANNED_BYTES = 2**18
_MARKS_IN_A_CALL = 2**15
_SPACE = b" \t\r\n"
_COMMA, _COLON = b",:"


def count_json(text: bytes | bytearray) -> tuple[int, int]:
    """Its values but those that come first in an array or object; and its arrays, objects and keys."""
    counts = np.zeros(256, np.int64)
    for _, codes, is_outside in _scanned(text):
        counts += np.bincount(codes[is_outside], minlength=256)
    return int(counts[_COMMA]), sum(int(counts[code]) for code in b"[{:")


def parse_json(text: bytes | bytearray, count: int) -> Any:
    """`count` is the sum of what `count_json` found. Raises ValueError."""
    return _parsed(text) if count <= _MARKS_IN_A_CALL else _Outline(text).value(0, len(text))


def _parsed(text: bytes | bytearray) -> Any:
    # Unlike the standard library's, this parser refuses NaN, half characters and deep nesting.
    return from_json(text, allow_inf_nan=False)


def _scanned(text: bytes | bytearray) -> Iterator[tuple[int, NDArray[np.uint8], NDArray[np.bool_]]]:
    """Piece by piece: where it starts, its bytes, and which of them are outside strings."""
    in_string, left_over = False, b""
    for start in range(0, len(text), _SCANNED_BYTES):
        before = b'"' * in_string + left_over
        piece = (before + text[start : start + _SCANNED_BYTES]).replace(b"\\\\", b"  ")
        left_over = b"\\" * piece.endswith(b"\\")
        codes = np.frombuffer(piece.replace(b'\\"', b"  "), np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"'))
        in_string = bool(inside[-1])
        yield start - len(before), codes, ~inside


class _Outline:
    """A text's marks: its brackets, commas and colons. The parser gets every byte between the cuts."""

    def __init__(self, text: bytes | bytearray) -> None:
        places, depths, depth = [], [], 0
        for start, codes, is_outside in _scanned(text):
            found = np.flatnonzero(is_outside & np.isin(codes, list(b"[]{},:")))
            steps = np.isin(codes[found], list(b"[{")).astype(np.int32) - np.isin(codes[found], list(b"]}"))
            after = depth + np.cumsum(steps)
            if after.min(initial=0) < 0 or after.max(initial=0) > MAX_JSON_DEPTH:
                raise ValueError(f"its brackets do not match, or are nested over {MAX_JSON_DEPTH} deep")
            depth += int(steps.sum())
            places.append((start + found).astype(np.int32))
            depths.append(np.where(codes[found] == _COMMA, -after, after).astype(np.int16))
        self._text, self._places = text, np.concatenate(places)
        self._depths = np.concatenate(depths)
        """After each mark, and negative for a comma."""

    def value(self, start: int, stop: int) -> Any:
        text, places = self._text, self._places
        first, after = places.searchsorted(np.array([start, stop], np.int32))
        if after - first <= _MARKS_IN_A_CALL:
            return self._part(start, stop)
        last = after - 1
        brackets = bytes(text[start : places[first] + 1].strip(_SPACE) + text[places[last] : stop].strip(_SPACE))
        if brackets not in (b"[]", b"{}"):
            raise ValueError(f"expected one array or object from byte {start} to {stop}")
        ends = np.append(first + np.flatnonzero(self._depths[first:last] == -self._depths[first]), last)
        whole: Any = [] if brackets == b"[]" else {}
        add = whole.extend if brackets == b"[]" else whole.update
        while first < last:
            near, far = ends.searchsorted([first, first + _MARKS_IN_A_CALL], "right")
            end = ends[max(near, far - 1)]
            add(self._items(first, end, brackets))
            first = end
        return whole

    def _items(self, before: int, after: int, brackets: bytes) -> Any:
        """Between two marks: some short ones, or one long one."""
        start, stop = self._places[before] + 1, self._places[after]
        if after - before <= _MARKS_IN_A_CALL:
            if items := self._part(start, stop, brackets[:1], brackets[1:]):
                return items
        elif brackets == b"[]":
            return [self.value(start, stop)]
        elif self._text[colon := self._places[before + 1]] == _COLON:
            [key] = self._part(start, colon + 1, b"{", b"0}")
            return {key: self.value(colon + 1, stop)}
        raise ValueError(f"expected an item at byte {start}")

    def _part(self, start: int, stop: int, opening: bytes = b"", closing: bytes = b"") -> Any:
        try:
            return _parsed(opening + self._text[start:stop] + closing)
        except ValueError as error:
            raise ValueError(f"{error}, counting from byte {start - len(opening)}") from None
