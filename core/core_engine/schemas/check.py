"""Validates finished JSON against the whole of its schema, within a time limit."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from core_engine.contracts.errors import RequestError
from core_engine.schemas import patterns
from core_engine.schemas.formats import FORMATS
from core_engine.schemas.plain import PlainSchema

CHECK_SECONDS = 2.0

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]


class SchemaCheck:
    """For any number of threads at once."""

    def __init__(self, schema: PlainSchema) -> None:
        self._definitions = schema.definitions
        self._patterns = patterns.compiled(schema.patterns)
        self._run = threading.local()
        keywords = {
            **Draft202012Validator.VALIDATORS,
            "$ref": self._reference,
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
            "contentSchema": _content,
        }
        kind = extend(Draft202012Validator, {name: self._timed(keyword) for name, keyword in keywords.items()})
        named = {name.rpartition("/")[2]: node for name, node in schema.definitions.items()}
        # The default registry fetches what it lacks.
        self._validator = kind({"allOf": [schema.root], "$defs": named}, registry=Registry())

    def miss(self, text: bytes) -> str | None:
        """What is wrong with the text, if anything."""
        self._run.deadline, self._run.known = time.thread_time() + CHECK_SECONDS, {}
        try:
            error = next(self._validator.iter_errors(json.loads(text, object_pairs_hook=_each_key_once)), None)
            error = error and best_match([error])
        except ValueError as cause:
            return f"it cannot be read as JSON: {cause}"
        except TimeoutError:
            raise RequestError(
                f"checking the output against its schema took over {CHECK_SECONDS:g} s; simplify the schema's patterns"
            ) from None
        except RecursionError:
            raise RequestError("the output or its schema's $refs are nested too deeply to be checked") from None
        finally:
            self._run.known = None
        return error and f"{error.validator or 'false'} fails at {error.json_path:.200}: {error.message:.300}"

    def _seconds_left(self) -> float:
        if (left := float(self._run.deadline - time.thread_time())) <= 0:
            raise TimeoutError
        return left

    def _timed(self, keyword: Keyword) -> Keyword:
        def timed(validator: Any, value: Any, instance: Any, schema: Any) -> Iterable[ValidationError] | None:
            self._seconds_left()
            return keyword(validator, value, instance, schema)

        return timed

    def _matches(self, pattern: str, text: str) -> bool:
        return self._patterns[pattern].search(text, timeout=self._seconds_left(), concurrent=True) is not None

    def _reference(self, validator: Any, name: str, instance: Any, _: Any) -> Errors:
        """Remembered, or a recursive union would take exponential time."""
        if (key := (name, id(instance))) not in self._run.known:
            error = next(validator.descend(instance, self._definitions[name]), None)
            self._run.known[key] = instance, error  # holding the instance keeps its id its own
        if error := self._run.known[key][1]:
            yield ValidationError.create_from(error)

    def _pattern(self, _: Any, pattern: str, instance: Any, __: Any) -> Errors:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield ValidationError(f"{instance!r:.100} does not match {pattern!r}")

    def _format(self, _: Any, name: str, instance: Any, __: Any) -> Errors:
        if isinstance(instance, str):
            try:
                if not self._matches(FORMATS[name].pattern, instance):
                    raise ValueError
                FORMATS[name].parse(instance)
            except ValueError:
                yield ValidationError(f"{instance!r:.100} is not a valid {name}")

    def _pattern_properties(self, validator: Any, schemas: dict[str, Any], instance: Any, _: Any) -> Errors:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, schema in schemas.items():
                if self._matches(pattern, key):
                    yield from validator.descend(instance[key], schema, path=key)

    def _additional_properties(self, validator: Any, others: Any, instance: Any, schema: dict[str, Any]) -> Errors:
        named, by_pattern = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in instance if isinstance(instance, dict) else ():
            if key not in named and not any(self._matches(pattern, key) for pattern in by_pattern):
                if others is False:
                    yield ValidationError(f"the property {key!r:.100} is not allowed")
                else:
                    yield from validator.descend(instance[key], others, path=key)


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader would keep one of the values and say nothing."""
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r:.100} is repeated")
        members[key] = value
    return members


def _multiple_of(validator: Any, step: float, instance: Any, _: Any) -> Errors:
    """In decimal, where 0.07 is a multiple of 0.01."""
    if validator.is_type(instance, "number") and (
        abs(instance) == math.inf or Fraction(repr(instance)) % Fraction(repr(step))
    ):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _unique_items(_: Any, unique: bool, instance: Any, __: Any) -> Errors:
    """By hashing: jsonschema compares each pair of objects."""
    seen = set()
    for item in instance if unique and isinstance(instance, list) else ():
        if (key := _hashable(item)) in seen:
            yield ValidationError(f"{item!r:.100} is repeated")
        seen.add(key)


def _hashable(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _content(validator: Any, schema: Any, instance: Any, _: Any) -> Errors:
    if isinstance(instance, str):
        try:
            content = json.loads(instance)
        except ValueError:
            yield ValidationError(f"{instance!r:.100} is not JSON")
        else:
            yield from validator.descend(content, schema)
