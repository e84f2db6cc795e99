"""Holds tool calls to their schemas: by a grammar where a call is forced, and else by a check."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core_engine.contracts.errors import RequestError
from core_engine.schemas.check import SchemaCheck
from core_engine.schemas.plain import COMPOSING, plain_schema, prepared_schema, require_keywords


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> "Function":
        given = tool["function"]
        return cls(given["name"], given.get("parameters") or {}, bool(given.get("strict")))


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


class StrictCalls:
    """Checks the calls that a model chose to make to `strict` functions."""

    def __init__(self, functions: Sequence[Function]) -> None:
        try:
            schemas = {one.name: plain_schema(_arguments_schema(one.parameters)) for one in functions if one.strict}
            self._checks = {name: SchemaCheck(schema) for name, schema in schemas.items()}
        except ValueError as error:
            raise RequestError(f"the parameters of a strict function cannot be enforced: {error}") from error
        self._calls: dict[int, dict[int, list[str]]] = defaultdict(dict)

    def add(self, choice: int, deltas: Sequence[Mapping[str, Any]]) -> None:
        for delta in deltas:
            function = delta["function"]
            self._calls[choice].setdefault(delta["index"], [function.get("name")]).append(function["arguments"])

    def check(self, choice: int) -> None:
        for name, *pieces in self._calls.pop(choice, {}).values():
            if name in self._checks and (miss := self._checks[name].miss("".join(pieces).encode())):
                raise RequestError(
                    f"the model called the strict function {name!r} with arguments that do not fit: {miss}; "
                    "sample again, or set tool_choice to 'required'"
                )


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters it lists, unless its schema says otherwise."""
    require_keywords(parameters)
    elsewhere = parameters.keys() & {*COMPOSING, "dependencies", "propertyNames", "unevaluatedProperties"}
    required, listed = parameters.get("required"), parameters.get("properties")
    names = listed if isinstance(listed, dict) else {}
    unlisted = isinstance(required, list) and any(str(name) not in names for name in required)
    return {"type": "object", **({} if elsewhere or unlisted else {"additionalProperties": False}), **parameters}
