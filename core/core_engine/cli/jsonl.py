"""The lines that `generate --input` reads and writes."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from core_engine import ConfigError, RequestError, RequestOutput


def numbered_lines(name: str) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. Each is decoded apart, so that one bad line spoils no other."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    for number, line in enumerate(data.splitlines(), 1):
        if line.decode("utf-8-sig", "replace").strip():
            yield number, line


def parse_line(line: bytes) -> dict[str, Any]:
    try:
        entry = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError("it is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RequestError(f'it is not JSON ({reason}); write one {{"prompt": "..."}} on each line') from None
    if isinstance(entry, str):
        return {"prompt": entry}
    given = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
    if len(given.keys() & {"prompt", "prompt_token_ids", "messages"}) != 1:
        raise RequestError('it must be an object with one of "prompt", "prompt_token_ids" or "messages"')
    return given


def result_fields(result: RequestOutput) -> dict[str, Any]:
    first = result.outputs[0]
    fields = {
        "prompt": result.prompt,
        "text": first.text,
        "finish_reason": first.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "outputs": [asdict(output) for output in result.outputs],
    }
    if result.prompt_logprobs is not None:
        fields["prompt_logprobs"] = asdict(result)["prompt_logprobs"]
    return fields
