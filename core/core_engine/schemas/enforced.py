"""The part of a schema that llguidance can enforce token by token. `check` sees to the rest."""

import itertools
import json
import math
from collections.abc import Callable
from typing import Any

from core_engine.schemas import patterns
from core_engine.schemas.formats import FORMATS
from core_engine.schemas.plain import COMPOSING, PlainSchema, Schema

MAX_WRITTEN_CHARACTERS = 4_000_000
_MOST_MEMBERS_SPELT_OUT = 4
_LARGEST_BOUND = 2**63 - 1024
"""llguidance reads a bound as a float, and then as an int64."""

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEPT = {"type", "const", "enum", "required", "$ref"}
_KEPT |= {f"{end}{thing}" for end in ("min", "max") for thing in ("Length", "Items", "Properties")}


def grammar_schema(schema: PlainSchema, compiles: Callable[[Schema], bool] | None = None) -> dict[str, Any]:
    """With `compiles`, each keyword that llguidance may refuse is tried alone, and left to the check if it does."""
    return _Writer(schema, compiles).document()


class _Writer:
    def __init__(self, schema: PlainSchema, compiles: Callable[[Schema], bool] | None) -> None:
        self._schema = schema
        self._careful = compiles is not None
        self._compiles = compiles or (lambda _: True)
        self._shared: dict[str, Schema] = {}
        self._characters = 0

    def document(self) -> dict[str, Any]:
        definitions = {name.rpartition("/")[2]: self._write(node) for name, node in self._schema.definitions.items()}
        return {"allOf": [self._write(self._schema.root)], "$defs": definitions | self._shared}

    def _write(self, node: Schema) -> Schema:
        if isinstance(node, bool):
            return node
        if node.get("not") in ({}, True):
            return False
        written: dict[str, Any] = {}
        further: list[Schema] = []
        for key, value in node.items():  # in their order, which is that of the output's properties
            if key in _KEPT:
                written[key] = value
            elif key in ("items", "additionalProperties"):
                written[key] = self._write(value)
            elif key in ("allOf", "anyOf", "prefixItems"):
                written[key] = [self._write(member) for member in value]
            elif key in ("properties", "patternProperties"):
                written[key] = {name: self._write(member) for name, member in value.items()}
            elif key == "oneOf":
                union = {"anyOf": [self._write(member) for member in value]}
                if "anyOf" in node:
                    further.append(union)
                else:
                    written |= union
        if any(map(_is_rounded, listed := _choices(node) or ())):
            written.pop("const" if "const" in node else "enum")
            further.append({"anyOf": [_around(value) if _is_rounded(value) else {"const": value} for value in listed]})
        if not node.keys() & COMPOSING:
            for keyword, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
                if keyword in node and plain not in node and "contains" not in node:
                    written[plain] = self._write(node[keyword])
        self._write_numbers(node, written)
        self._write_keys(node, written)
        self._write_set(node, written)
        if texts := self._patterns(node):
            written["pattern"] = texts[0]
        if further := [*further, *({"pattern": text} for text in texts[1:])]:
            written["allOf"] = [*written.get("allOf", ()), *further]
        return written

    def _patterns(self, node: dict[str, Any]) -> list[str]:
        given = [node["pattern"]] if "pattern" in node else []
        given += [FORMATS[node["format"]].pattern] if "format" in node else []
        lengths: dict[str, int] = {key: node[key] for key in ("minLength", "maxLength") if key in node}
        kept: list[str] = []
        for text in itertools.chain.from_iterable(map(patterns.for_grammar, given)):
            self._spend(len(text))
            if self._compiles({"type": "string", **lengths, "allOf": [{"pattern": each} for each in (*kept, text)]}):
                kept.append(text)
        return kept

    def _write_numbers(self, node: dict[str, Any], written: dict[str, Any]) -> None:
        kind = "integer" if "integer" in node.get("type", ()) and "number" not in node["type"] else "number"
        kept: dict[str, Any] = {}
        for key in (*_BOUNDS, "multipleOf"):
            if (value := node.get(key)) is None:
                continue
            if key in _BOUNDS and abs(value) > _LARGEST_BOUND:
                if kind != "integer" or abs(value) > 2**64:
                    continue
                value = max(value, -_LARGEST_BOUND)  # the upper end saturates by itself
            kept[key] = value
        if kept and not self._compiles({"type": kind, **kept}):
            kept = {key: value for key, value in kept.items() if self._compiles({"type": kind, key: value})}
        written |= kept

    def _write_keys(self, node: dict[str, Any], written: dict[str, Any]) -> None:
        """llguidance knows no `propertyNames`, so they become `properties` or `patternProperties`."""
        names, named = self._resolved(node.get("propertyNames", {})), node.get("properties", {})
        lengths = names.get("minLength", 0), names.get("maxLength")
        if by_pattern := written.pop("patternProperties", None):
            keys = [self._key_pattern(text, *lengths) for text in by_pattern]
            apart = {"type": "object", "patternProperties": dict.fromkeys(keys, True)}
            if len(set(keys)) < len(keys) or not self._compiles(apart):
                written.pop("additionalProperties", None)
                return
            written["patternProperties"] = dict(zip(keys, by_pattern.values(), strict=True))
            if node.get("type") == "object" and not node.keys() & {"properties", "required", *COMPOSING}:
                written.setdefault("additionalProperties", False)  # pydantic means it, and does not write it
        elif (values := written.get("additionalProperties", True)) is False:
            return
        elif (choices := _choices(names)) is not None:
            self._spend(len(json.dumps(choices)) + 32 * len(choices))
            name = f"values{len(self._shared)}"
            self._shared[name] = values
            listed = {key: {"$ref": f"#/$defs/{name}"} for key in choices if isinstance(key, str) and key not in named}
            written.update(properties=written.get("properties", {}) | listed, additionalProperties=False)
        elif names.keys() & {"pattern", "format", "minLength", "maxLength"}:
            text = names.get("pattern", FORMATS[names["format"]].pattern if "format" in names else r"^[\s\S]*$")
            key = self._key_pattern(text, *lengths)
            # A pattern's schema would apply to the named properties too.
            if (not named or values is True) and self._compiles({"type": "string", "pattern": key}):
                written.update(patternProperties={key: values}, additionalProperties=False)

    def _key_pattern(self, pattern: str, low: int, high: int | None) -> str:
        self._spend(len(pattern))
        main = patterns.for_grammar(pattern)[0]
        return patterns.with_lengths(main, low, high) if low or high is not None else main

    def _write_set(self, node: dict[str, Any], written: dict[str, Any]) -> None:
        """A set of a few possible members is a choice among their arrangements."""
        if not node.get("uniqueItems") or node.get("type") != "array" or node.keys() & {"prefixItems", "enum"}:
            return
        if (members := _choices(self._resolved(node.get("items", {})))) is None:
            return
        written["maxItems"] = min(len(members), node.get("maxItems", len(members)))
        if len(members) <= _MOST_MEMBERS_SPELT_OUT and not self._careful:
            sizes = range(len(members) + 1)
            written["enum"] = [order for size in sizes for order in itertools.permutations(members, size)]
            self._spend(len(json.dumps(written["enum"])))

    def _resolved(self, node: Schema) -> dict[str, Any]:
        if isinstance(node, dict) and "$ref" in node:
            node = self._schema.definitions[node["$ref"]]
        return node if isinstance(node, dict) else {} if node else {"enum": []}

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_WRITTEN_CHARACTERS:
            raise ValueError(f"its grammar comes to more than {MAX_WRITTEN_CHARACTERS} characters; use a smaller one")


def _is_rounded(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < _LARGEST_BOUND and float(value) != value


def _around(value: int) -> Schema:
    """llguidance would force the nearest float, which is another integer."""
    low, high = math.nextafter(value, -math.inf), math.nextafter(value, math.inf)
    return {"type": "integer", "minimum": low, "maximum": high}


def _choices(node: dict[str, Any]) -> list[Any] | None:
    if "const" in node:
        return [node["const"]]
    return node.get("enum", [False, True] if node.get("type") == "boolean" else None)
