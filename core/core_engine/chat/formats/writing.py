"""Writes calls in a format, for templates that do not write them themselves."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from core_engine.chat.formats.description import CallFormat


def written_calls(form: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    def written(index: int, call: Mapping[str, Any]) -> str:
        name, arguments = call["function"]["name"], _arguments(form, call["function"]["arguments"])
        return _filled(form.call[0], name=name, arguments=arguments, index=str(index), id=str(call.get("id", "")))

    return form.before[0] + form.between.join(written(*each) for each in enumerate(calls)) + form.after


def _arguments(form: CallFormat, arguments: Any) -> str:
    if form.values == "json" or not isinstance(arguments, Mapping):
        return _json(arguments)
    return form.separator.join(
        _filled(form.argument, key=str(key), value=_value(form, value), is_string=_json(isinstance(value, str)))
        for key, value in arguments.items()
    )


def _value(form: CallFormat, value: Any) -> str:
    if isinstance(value, str) and form.values != "python":
        return form.quote + value + form.quote
    if form.values == "python" and isinstance(value, bool | None):
        return repr(value)
    if form.values == "quoted" and isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_value(form, member)}" for key, member in value.items()) + "}"
    if form.values == "quoted" and isinstance(value, list):
        return "[" + ",".join(_value(form, item) for item in value) + "]"
    return _json(value)


def _filled(pattern: str, **fields: str) -> str:
    return re.sub(r"\{(\w+)\}", lambda found: fields.get(found[1], found[0]), pattern)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
