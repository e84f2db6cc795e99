"""The grammar that makes any model write a tool call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from core_engine.engine.structured.schema import COMPOSING, prepared_schema
from core_engine.server.protocol import Function


def call_grammar(
    functions: Sequence[Function], *, several: bool, or_answer: Mapping[str, Any] | str | None = None
) -> str:
    """Lark for a JSON list of calls, or else for an answer that fits the schema `or_answer`."""
    rules = [
        "start: calls" if or_answer is None else f"start: calls | %json {prepared_schema(or_answer)}",
        'calls: "[" call (", " call)* "]"' if several else 'calls: "[" call "]"',
        "call: " + " | ".join(f"call{number}" for number in range(len(functions))),
    ]
    for number, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        # Each schema is compiled apart, so that its references resolve against its own root.
        rules.append(f'call{number}: {head} %json {prepared_schema(_arguments_schema(function.parameters))} "}}"')
    return "\n".join(rules)


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters it lists, unless its schema says otherwise."""
    elsewhere = parameters.keys() & {*COMPOSING, "dependencies", "propertyNames", "unevaluatedProperties"}
    required, listed = parameters.get("required"), parameters.get("properties")
    names = listed if isinstance(listed, dict) else {}
    unlisted = isinstance(required, list) and any(str(name) not in names for name in required)
    return {"type": "object", **({} if elsewhere or unlisted else {"additionalProperties": False}), **parameters}
