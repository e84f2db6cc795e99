"""Reads a file of JSON records: one on each line, one list of them, or indented ones that follow each other."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_BOM = "\N{BYTE ORDER MARK}"
_BETWEEN_RECORDS = re.compile(rf"[\s,{_BOM}]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_IN_JSON = {"```": "a code fence", "//": "a comment", "#": "a comment", "'": "a single quote"}
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY", b"PAR1\x15")
"""How gzip, zip, zstd, xz, bzip2 and Parquet files begin."""
NOT_UTF_8 = "it is not UTF-8; save the file as UTF-8"


@dataclass(frozen=True)
class Record:
    number: int
    """Its line, or its place in the list. From 1."""
    value: Any = None
    problem: str | None = None


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 are kept, for `is_text` to find, so that they spoil only their own line."""
    if data.startswith(_COMPRESSED):
        raise ValueError("it is compressed, or in a binary format; unpack it, or save it as JSON Lines")
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "surrogateescape"))


def is_text(decoded: str) -> bool:
    return not _UNDECODED.search(decoded)


def read_records(text: str) -> list[Record]:
    """A bad line has a `problem`. Where records span lines none can be told apart, and a fault is a ValueError."""
    lines = [(number, line.lstrip(_BOM).strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if lines and (lines[0][1] == "{" or (lines[0][1][0] == "[" and lines[-1][1].endswith("]"))):
        return list(_documents(text))
    return [_line(number, line) for number, line in lines]


def _line(number: int, line: str) -> Record:
    if not is_text(line):
        return Record(number, problem=NOT_UTF_8)
    try:
        return Record(number, json.loads(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Record(number, problem=_not_json(error))


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error})"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    reason = next((name for start, name in _NOT_IN_JSON.items() if after.startswith(start)), error.msg)
    if before.endswith(",") and after.startswith(("]", "}")):
        reason = "a comma after the last item"
    line = f"line {error.lineno}, " if "\n" in error.doc else ""
    return f"it is not JSON ({reason.removesuffix(' at')} at {line}column {error.colno})"


def _documents(text: str) -> Iterator[Record]:
    if not is_text(text):
        raise ValueError(NOT_UTF_8)
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (following := _skip(text, end)) < len(text):
        line, start = line + text.count("\n", start, following), following
        is_first = end == 0
        if not is_first and "\n" not in text[end:start]:
            raise ValueError(f"line {line} holds two records; give each a line of its own")
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(_not_json(error)) from None
        if is_first and isinstance(value, list) and _skip(text, end) == len(text):
            yield from (Record(number, item) for number, item in enumerate(value, 1))
        else:
            yield Record(line, value)


def _skip(text: str, start: int) -> int:
    found = _BETWEEN_RECORDS.match(text, start)
    return found.end() if found else start
