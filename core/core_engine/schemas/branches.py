"""A schema as a choice among simple ones, for syntaxes other than JSON, whose grammars llguidance cannot write."""

from itertools import islice, product
from typing import Any

from core_engine.contracts.errors import RequestError
from core_engine.schemas.plain import Schema

Branch = dict[str, Any]
"""It has no $ref, allOf or anyOf at its top, and one `type` unless it allows any."""

TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_STEPS = 500_000
"""Each is about one property in one combination. A long `allOf` takes their square, and one of unions far more."""
_MOST_BRANCHES = 256
_DEEPEST = 32
_PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}


class Branches:
    def __init__(self, document: dict[str, Any]) -> None:
        """`document` is what `grammar_schema` gives."""
        self.root: Schema = {"allOf": document["allOf"]}
        self._definitions: dict[str, Schema] = document["$defs"]
        self._expanded: dict[str, list[Branch]] = {}
        self._steps = 0

    def of(self, node: Schema) -> list[Branch]:
        """Each with its type, where the schema shows one. A `const` is an `enum` of one."""
        typed = []
        for branch in self._expand(node, 0):
            types = branch.get("type")
            if "enum" in branch:
                self._spend(len(branch["enum"]) // 4)
                for kind in dict.fromkeys(map(_type_of, branch["enum"])):
                    if types is None or _common_types([kind], types):
                        members = [value for value in branch["enum"] if _type_of(value) == kind]
                        typed.append(branch | {"type": kind, "enum": members})
            else:
                typed += [branch] if types is None else [branch | {"type": kind} for kind in types]
        return typed

    @staticmethod
    def member(branch: Branch, key: str | None) -> Schema:
        others = {"anyOf": [branch.get("additionalProperties", True), *branch.get("patternProperties", {}).values()]}
        schema: Schema = branch.get("properties", {}).get(key, others)
        return schema

    def document(self, node: Schema) -> dict[str, Any]:
        """A part of the schema, with the definitions that it needs."""
        needed: dict[str, Schema] = {}
        waiting: list[Any] = [node]
        while waiting:
            if isinstance(part := waiting.pop(), list):
                waiting += part
            elif isinstance(part, dict):
                waiting += part.values()
                if (name := _name(part)) in self._definitions and name not in needed:
                    waiting.append(needed.setdefault(name, self._definitions[name]))
        return {"allOf": [node], "$defs": needed}

    def _expand(self, node: Schema, depth: int) -> list[Branch]:
        self._spend(1)
        if isinstance(node, bool) or depth > _DEEPEST:
            return [{}] if node else []
        own = {key: value for key, value in node.items() if key not in ("$ref", "allOf", "anyOf", "const", "pattern")}
        if "const" in node:
            own["enum"] = [node["const"]]
        if "pattern" in node:
            own["patterns"] = [node["pattern"]]
        if isinstance(own.get("type"), str):
            own["type"] = [own["type"]]
        factors = [self._expand(part, depth + 1) for part in node.get("allOf", ())]
        if name := _name(node):
            if name not in self._expanded:
                self._expanded[name] = []  # a union that holds itself gains nothing by it
                self._expanded[name] = self._expand(self._definitions[name], depth + 1)
            factors.append(self._expanded[name])
        if "anyOf" in node:
            factors.append([branch for part in node["anyOf"] for branch in self._expand(part, depth + 1)])
        branches = [own]
        for factor in factors:
            # Fewer choices still fit the schema.
            pairs = list(islice(product(branches, factor), _MOST_BRANCHES))
            self._spend(sum(_cost(*pair) for pair in pairs))
            branches = [_both(*pair) for pair in pairs]
        return branches

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise RequestError(
                f"a tool's parameters take over {MAX_STEPS} steps to combine; list the properties of its allOf in one "
                "object, or use fewer unions"
            )


def as_schema(branch: Branch) -> Schema:
    plain = {key: value for key, value in branch.items() if key != "patterns"}
    return plain | {"allOf": [{"pattern": one} for one in branch["patterns"]]} if "patterns" in branch else plain


def _name(node: dict[str, Any]) -> str:
    return reference.rpartition("/")[2] if isinstance(reference := node.get("$ref"), str) else ""


def _cost(one: Branch, other: Branch) -> int:
    names = sum(len(branch.get(key, ())) for branch in (one, other) for key in ("properties", "required", "patterns"))
    return 1 + names + len(one.get("enum", ())) * len(other.get("enum", ())) // 64


def _both(one: Branch, other: Branch) -> Branch:
    merged = one | other
    for key in one.keys() & other.keys():
        ours, theirs = one[key], other[key]
        if key in _LOWER | _UPPER:
            merged[key] = max(ours, theirs) if key in _LOWER else min(ours, theirs)
        elif key in ("required", "patterns"):
            merged[key] = list(dict.fromkeys([*ours, *theirs]))
        elif key == "type":
            merged[key] = _common_types(ours, theirs)
        elif key == "enum":
            merged[key] = [value for value in ours if value in theirs]
        elif key in ("items", "additionalProperties"):
            merged[key] = _all_of(ours, theirs)
    if "properties" in merged:
        names = {**one.get("properties", {}), **other.get("properties", {})}
        merged["properties"] = {name: _all_of(_listed(one, name), _listed(other, name)) for name in names}
    return merged


def _listed(branch: Branch, name: str) -> Schema:
    others = "patternProperties" in branch or branch.get("additionalProperties", True)
    schema: Schema = branch.get("properties", {}).get(name, others)
    return schema


def _all_of(one: Schema, other: Schema) -> Schema:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _common_types(one: list[str], other: list[str]) -> list[str]:
    def has(types: list[str], kind: str) -> bool:
        return kind in types or (kind == "integer" and "number" in types)

    return [kind for kind in dict.fromkeys([*one, *other]) if has(one, kind) and has(other, kind)]


def _type_of(value: Any) -> str:
    return _PYTHON_TYPES.get(type(value), "null")
