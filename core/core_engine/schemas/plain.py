"""Reads a JSON schema of any draft into the one plain form that the grammar and the check both start from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from core_engine.contracts.errors import RequestError
from core_engine.schemas.formats import ANY_TEXT, FORMATS, INTEGER_RANGES, STANDARD

Schema = dict[str, Any] | bool

MAX_SCHEMA_DEPTH = 64
MAX_SUBSCHEMAS = 100_000
COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
"""Keywords by which other schemas apply to the same value."""
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""For llguidance. Left free to write whitespace, a small model may write nothing else."""

_ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {f"{end}{thing}" for end in ("min", "max") for thing in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_VALUES = {"$ref": str, "pattern": str, "format": str, "uniqueItems": bool, "enum": list, "const": object}
_REFUSED = {"$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"}
_KEYWORDS = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_COUNTS, *_NUMBERS, *_VALUES, *_REFUSED}
_KEYWORDS |= {"type", "required", "dependentRequired"}
_NOTES = {"title", "description", "default", "$schema", "$defs", "definitions", "x-guidance"}
_ANNOTATIONS = {"examples", "example", "deprecated", "readOnly", "writeOnly", "nullable"}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


@dataclass(frozen=True)
class PlainSchema:
    """Draft 2020-12 without annotations. Each `$ref` is a key of `definitions`."""

    root: Schema
    definitions: dict[str, Schema]
    patterns: frozenset[str]
    """Every regex that the check will need."""


def prepared_schema(schema: Mapping[str, Any] | str) -> str:
    """The schema as JSON text, checked against the limits, with the compiler's options inside it."""
    try:
        parsed = json.loads(schema.removeprefix("\N{BYTE ORDER MARK}")) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError(f"found {type(parsed).__name__}")
        _check_depth(parsed)
        return json.dumps({**parsed, "x-guidance": JSON_OPTIONS | parsed.get("x-guidance", {})}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not a usable JSON object: {error}") from error


def plain_schema(document: Any) -> PlainSchema:
    """Raises ValueError for a schema that is malformed or cannot be enforced."""
    _check_depth(document)
    require_keywords(document)
    return _Reader(document).read()


def require_keywords(document: Any) -> None:
    """Unknown keys mean nothing, so a wrapper around a schema, or its properties alone, would allow any JSON."""
    if not isinstance(document, dict) or _current(dict(document)).keys() & _KEYWORDS:
        return
    for key, value in document.items():
        is_note = key in _NOTES | _ANNOTATIONS or str(key).startswith(("x-", "$"))
        if not is_note or (key in ("title", "description") and isinstance(value, dict)):
            inner = next((name for name in ("schema", "json_schema", "parameters") if name in document), None)
            remedy = f"give what is under {inner!r}" if inner else 'write {"type": "object", "properties": {...}}'
            raise RequestError(f"the JSON schema has {key!r:.60} and no keyword, so it would allow anything; {remedy}")


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep")


class _References:
    """Finds what a `$ref` names within one document."""

    def __init__(self, document: Any) -> None:
        self._named = {"": document}
        self._bases: dict[int, str] = {}
        self._ends: dict[int, Any] = {}
        self._index(document, "")

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(name := node.get("$id"), str):
                base, anchor = (base, name[1:]) if name.startswith("#") else urldefrag(urljoin(base, name))
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, node)
            if isinstance(name := node.get("$anchor"), str):
                self._named.setdefault(f"{base}#{name}", node)
            self._bases[id(node)] = base
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self._index(child, base)

    def target(self, node: dict[str, Any]) -> Any:
        """Goes on through schemas that are only a reference."""
        passed: set[int] = set()
        while True:
            passed.add(id(node))
            node = self._ends[id(node)] if id(node) in self._ends else self._look_up(node)
            if not (isinstance(node, dict) and node.keys() - _NOTES == {"$ref"} and isinstance(node["$ref"], str)):
                self._ends |= dict.fromkeys(passed, node)
                return node
            if id(node) in passed:
                raise ValueError(f"the $ref {node['$ref']!r:.100} leads only to itself")

    def _look_up(self, node: dict[str, Any]) -> Any:
        reference, base = node["$ref"], self._bases[id(node)]
        address, _, fragment = reference.partition("#")
        if (address := urljoin(base, address)) not in self._named:
            raise ValueError(f"the engine does not fetch the $ref {reference!r:.100}; put that schema under $defs")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            found = self._named[address]
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            return found
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference!r:.100} names nothing in the schema") from None


class _Reader:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._references = _References(document)
        self._names: dict[tuple[int, str | None], str] = {}
        self._waiting: list[tuple[str, Any, str | None]] = []
        self._patterns: set[str] = set()
        self._keywords: set[str] = set()
        self._count = 0

    def read(self) -> PlainSchema:
        root, definitions = self._read(self._document), {}
        while self._waiting:
            name, node, tag = self._waiting.pop()
            definitions[name] = self._read(node, tag)
        if {"unevaluatedProperties", "patternProperties"} <= self._keywords:  # jsonschema would search with `re`
            raise ValueError("unevaluatedProperties cannot be checked with patternProperties; use additionalProperties")
        return PlainSchema(root, definitions, frozenset(self._patterns))

    def _read(self, node: Any, tag: str | None = None) -> Schema:
        """`tag` is the property by which a union tells its members apart. It must be written, even with a default."""
        self._count += 1
        if self._count > MAX_SUBSCHEMAS:
            raise ValueError(f"it comes to more than {MAX_SUBSCHEMAS} subschemas")
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {node!r:.60}")
        given = _current({key: value for key, value in node.items() if value is not None or key == "const"})
        union = given.get("discriminator")
        if isinstance(union, dict) and isinstance(union.get("propertyName"), str) and given.keys() & {"oneOf", "anyOf"}:
            tag = union["propertyName"]

        schema = {key: self._value(key, value, tag) for key, value in given.items() if key in _KEYWORDS}
        if "$ref" in schema:
            schema["$ref"] = self._name(self._references.target(node), tag)
        if tag in schema.get("properties", ()):
            schema["required"] = list(dict.fromkeys([*schema.get("required", ()), tag]))
        if "propertyNames" in schema:
            schema["propertyNames"] = self._numbered_keys(given["propertyNames"]) or schema["propertyNames"]
        if "format" in schema:
            _settle_format(schema)
        self._keywords.update(schema)
        self._patterns.update(schema.get("patternProperties", ()))
        if "pattern" in schema:
            self._patterns.add(schema["pattern"])
        if "format" in schema:
            self._patterns.add(FORMATS[schema["format"]].pattern)
        return schema

    def _value(self, key: str, value: Any, tag: str | None) -> Any:
        if key in _REFUSED:
            raise ValueError(f"{key} is not supported; write the schema without it")
        if key in _ONE_SCHEMA:
            return self._read(value)
        if key in _SCHEMA_LISTS and isinstance(value, list):
            return [self._read(member, None if key == "prefixItems" else tag) for member in value]
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            return {name: self._read(member) for name, member in value.items()}
        if not _is_well_formed(key, value):
            raise ValueError(f"{key} cannot be {value!r:.60}")
        return int(value) if key in _COUNTS else value

    def _name(self, target: Any, tag: str | None) -> str:
        if (key := (id(target), tag)) not in self._names:
            self._names[key] = f"#/$defs/{len(self._names)}"
            self._waiting.append((self._names[key], target, tag))
        return self._names[key]

    def _numbered_keys(self, names: Any) -> Schema | None:
        """pydantic lists the keys of an `IntEnum` as numbers, and reads them from strings."""
        if isinstance(names, dict) and isinstance(names.get("$ref"), str):
            names = self._references.target(names)
        if isinstance(names, dict) and names.get("type") == "integer" and isinstance(names.get("enum"), list):
            self._count += len(names["enum"])
            return {"enum": [str(number) for number in names["enum"]]}
        return None


def _is_well_formed(key: str, value: Any) -> bool:
    def is_names(names: Any) -> bool:
        return isinstance(names, list) and all(isinstance(name, str) for name in names)

    if key in _NUMBERS:
        return type(value) in (int, float) and abs(value) < 2**1024 and (key != "multipleOf" or value > 0)
    if key in _COUNTS:
        return type(value) in (int, float) and value >= 0 and value % 1 == 0
    if key == "type":
        return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
    if key == "dependentRequired":
        return isinstance(value, dict) and all(map(is_names, value.values()))
    return is_names(value) if key == "required" else isinstance(value, _VALUES.get(key, ()))


def _current(node: dict[str, Any]) -> dict[str, Any]:
    """Respells the keywords of older drafts. Their shape tells them, since `$schema` is often absent or wrong."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(needs := node.get("dependencies"), dict):
        schemas = {name: {"required": need} if isinstance(need, list) else need for name, need in needs.items()}
        node["allOf"] = [*node.get("allOf", ()), {"dependentSchemas": schemas}]
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(members := node.get("properties"), dict):
        flagged = [
            name for name, member in members.items() if isinstance(member, dict) and member.get("required") is True
        ]
        if flagged:
            node["required"] = [*node.get("required", ()), *flagged]

    if node.get("contentEncoding") == "base64":
        node.setdefault("format", "base64")
    if node.get("contentMediaType") == "application/json" and "contentEncoding" not in node:
        node.setdefault("contentSchema", True)
    else:
        node.pop("contentSchema", None)
    return node


def _settle_format(schema: dict[str, Any]) -> None:
    """Leaves `format` only where it is one of `FORMATS`."""
    name, types = schema.pop("format"), schema.get("type", "string")
    # zod writes the pattern that defines a format of its own beside it.
    defined = any(isinstance(part, dict) and "pattern" in part for part in (schema, *schema.get("allOf", ())))
    if name in INTEGER_RANGES:
        low, high = INTEGER_RANGES[name]
        schema.update(minimum=max(low, schema.get("minimum", low)), maximum=min(high, schema.get("maximum", high)))
        if "string" in types and "type" in schema:  # as protobuf writes its int64
            schema.setdefault("pattern", r"^-?\d{1,18}$" if low else r"^\d{1,19}$")
    elif "string" not in types or name in ANY_TEXT or (defined and name not in STANDARD):
        return
    elif name not in FORMATS:
        raise ValueError(f"the format {name!r:.60} is unknown; give a pattern beside it, or leave it out")
    elif name == "uri" and schema.get("maxLength") == 2083:  # all that tells pydantic's HttpUrl from its AnyUrl
        schema["format"] = "http-url"
    else:
        schema["format"] = name
