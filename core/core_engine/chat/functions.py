"""A tool that a model may call, and what its schema says of the arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from core_engine.chat.lazy import lazy
from core_engine.contracts.errors import RequestError
from core_engine.schemas.branches import Branch, Branches
from core_engine.schemas.enforced import grammar_schema
from core_engine.schemas.plain import COMPOSING, PlainSchema, Schema, plain_schema, require_keywords

if TYPE_CHECKING:
    from core_engine.schemas.check import SchemaCheck

ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: str = "{}"
    """As JSON, so that a grammar can be looked up by its functions."""
    strict: bool = False
    """What no grammar can enforce is refused or checked, and not let pass."""

    @classmethod
    def of(cls, tool: Any, *, strict: bool = False) -> Function:
        tool = tool.model_dump() if hasattr(tool, "model_dump") else tool
        if callable(tool):
            from transformers.utils.chat_template_utils import get_json_schema

            tool = get_json_schema(tool)
        given = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str) or not given["name"]:
            raise RequestError('each tool must be like {"type": "function", "function": {"name": ...}}')
        try:
            parameters = json.dumps({**(given.get("parameters") or {})}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the parameters of {given['name']!r} are no JSON schema: {error}") from error
        return cls(given["name"], parameters, strict or bool(given.get("strict")))

    @lazy
    def schema(self) -> PlainSchema:
        """Tools come from many hands, so one that is not strict loses what cannot be read, and the rest holds."""
        parameters = json.loads(self.parameters)
        for prepare in (dict, _without_patterns):
            try:
                schema = plain_schema(_closed(prepare(parameters)))
                grammar_schema(schema)
                return schema
            except (TypeError, ValueError, RecursionError, RequestError) as error:
                if self.strict:
                    raise RequestError(f"the parameters of {self.name!r} cannot be enforced: {error}") from error
        return plain_schema(ANY_OBJECT)

    def read_ahead(self, *, types: bool) -> None:
        """Afterwards `miss` costs only what its text does, and with `types`, so do `types_of` and `takes`."""
        _ = self.strict and self._check, types and self._ambiguous

    def types_of(self, key: str) -> set[str] | None:
        """The JSON types that an argument may have, or None for any."""
        return self._types.get(key, self._types[None])

    def takes(self, key: str, value: str) -> bool:
        """Whether this JSON fits an argument that may also be a string."""
        name = json.dumps(f":{key}" if key in self._types else "unlisted")
        return not (self._ambiguous and self._ambiguous.miss(f"{{{name}: {value}}}".encode()))

    @lazy
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for whole in self._wholes for key in whole.get("properties", ())))

    @lazy
    def _wholes(self) -> list[Branch]:
        return self._branches.of(self._branches.root)

    @lazy
    def _types(self) -> dict[str | None, set[str] | None]:
        """Under None are those of any key that is not listed."""
        values = {key: self._branches.of(self._member(key)) for key in (*self.keys, None)}
        return {
            key: {one["type"] for one in each} if each and all("type" in one for one in each) else None
            for key, each in values.items()
        }

    @lazy
    def _ambiguous(self) -> SchemaCheck | None:
        """One check for all the arguments that may be a string or something else, so that they share definitions."""
        members = {
            "unlisted" if key is None else f":{key}": self._member(key)
            for key, types in self._types.items()
            if types and types > {"string"}
        }
        with suppress(ValueError, RequestError):  # without it they are read by their looks
            return self._checker(plain_schema(self._branches.document({"properties": members}))) if members else None
        return None

    def _member(self, key: str | None) -> Schema:
        return {"anyOf": [False, *(self._branches.member(whole, key) for whole in self._wholes)]}

    def miss(self, arguments: str) -> str | None:
        return self._check.miss(arguments.encode())

    @lazy
    def _branches(self) -> Branches:
        return Branches(grammar_schema(self.schema))

    @lazy
    def _check(self) -> SchemaCheck:
        return self._checker(self.schema)

    def _checker(self, schema: PlainSchema) -> SchemaCheck:
        from core_engine.schemas.check import SchemaCheck

        try:
            return SchemaCheck(schema)
        except ValueError as error:
            raise RequestError(f"the parameters of {self.name!r} cannot be enforced: {error}") from error


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters it lists, unless its schema says otherwise."""
    require_keywords(parameters)
    elsewhere = parameters.keys() & {*COMPOSING, "dependencies", "propertyNames", "unevaluatedProperties"}
    required, listed = parameters.get("required"), parameters.get("properties")
    names = listed if isinstance(listed, dict) else {}
    unlisted = isinstance(required, list) and any(str(name) not in names for name in required)
    return {"type": "object", **({} if elsewhere or unlisted else {"additionalProperties": False}), **parameters}


def _without_patterns(node: Any) -> Any:
    if isinstance(node, dict):
        kept = (item for item in node.items() if item[0] not in ("format", "pattern") or not isinstance(item[1], str))
        return {key: _without_patterns(value) for key, value in kept}
    return list(map(_without_patterns, node)) if isinstance(node, list) else node
