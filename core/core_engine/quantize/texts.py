"""Reads a calibration file."""

import json
from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError

TEXT_KEYS = ("text", "content", "messages", "prompt", "completion")


def read_texts(path: Path) -> list[str]:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"the calibration file {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"the calibration file {path} is not UTF-8 text\n  fix: save it as UTF-8") from error
    suffix = path.suffix.lower()
    if suffix == ".json" and content.lstrip().startswith("["):
        texts = _parse(content, str(path))
    elif suffix in (".json", ".jsonl", ".ndjson"):  # data sets are often saved as .json with a record a line
        lines = enumerate(content.split("\n"), start=1)
        texts = [text for number, line in lines if line.strip() for text in _parse(line, f"{path}, line {number},")]
    else:
        texts = [content]
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise ConfigError(f"the calibration file {path} holds no text")
    return texts


def _parse(source: str, place: str) -> list[str]:
    try:
        return _texts_in(json.loads(source), place)
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place} is not JSON: {error}") from error


def _texts_in(record: Any, place: str) -> list[str]:
    if isinstance(record, str):
        return [record.encode(errors="replace").decode()]  # JSON can spell half a character, which no tokenizer takes
    if isinstance(record, list):
        return [text for item in record for text in _texts_in(item, place)]
    if isinstance(record, dict) and (keys := [key for key in TEXT_KEYS if key in record]):
        return _texts_in([record[key] for key in keys if record[key] is not None], place)
    raise ConfigError(f"{place} must hold a string, or an object with one of {', '.join(TEXT_KEYS)}")
