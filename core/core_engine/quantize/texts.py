"""Reads a calibration file."""

from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.records import NOT_UTF_8, Record, decode, is_text, read_records

TEXT_KEYS = ("text", "content", "messages", "prompt", "completion")
_DEEPEST = 64


def read_texts(path: Path) -> list[str]:
    try:
        content = decode(path.read_bytes())
        if not is_text(content):
            raise ValueError(NOT_UTF_8)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        records = read_records(content) if is_json else [Record(1, content)]
    except OSError as error:
        raise ConfigError(f"the calibration file {path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError(f"cannot use the calibration file {path}: {error}") from error
    texts = []
    for record in records:
        place = f"{path}, line {record.number},"
        if record.problem:
            raise ConfigError(f"{place} {record.problem.removeprefix('it ')}")
        texts += _texts_in(record.value, place)
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise ConfigError(f"the calibration file {path} holds no text")
    return texts


def _texts_in(record: Any, place: str, depth: int = 0) -> list[str]:
    if depth > _DEEPEST:
        raise ConfigError(f"{place} is nested more than {_DEEPEST} levels deep")
    if isinstance(record, str):
        return [record.encode(errors="replace").decode()]  # JSON can spell half a character, which no tokenizer takes
    if isinstance(record, list):
        return [text for item in record for text in _texts_in(item, place, depth + 1)]
    if isinstance(record, dict) and (keys := [key for key in TEXT_KEYS if key in record]):
        return _texts_in([record[key] for key in keys if record[key] is not None], place, depth)
    if isinstance(record, dict) and "tool_calls" in record:  # a message that is only a call
        return []
    raise ConfigError(f"{place} must hold a string, or an object with one of {', '.join(TEXT_KEYS)}")
