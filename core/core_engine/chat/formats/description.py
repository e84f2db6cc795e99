"""What describes a format, and the files that hold descriptions. Both the parser and the grammar follow from one."""

import functools
import json
import tomllib
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from core_engine.contracts.errors import ConfigError
from core_engine.spelling import nearest

RESPONSE_TEMPLATE = "hf"
"""vLLM's name for the checkpoint's own response template."""


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: tuple[str, ...] = ()
    seen_in: tuple[str, ...] = ()
    """A chat template that holds all of these teaches the format."""
    open: str
    close: str
    then: str = ""
    """What follows the reasoning, before an answer or a call."""
    answer: str = ""
    """What begins an answer."""
    skip: tuple[str, ...] = ()
    """Other markup that is no part of the answer."""

    def __post_init__(self) -> None:
        if not all(map(str.strip, (self.open, self.close, *self.skip))):
            raise ValueError("open, close and skip must not be blank")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The calls of a reply are `before`, then `call` for each with `between` between them, then `after`."""

    names: tuple[str, ...] = ()
    seen_in: tuple[str, ...] = ()
    """For templates that write no calls themselves."""
    opener: tuple[str, ...] = ()
    """How much of the beginning shows that calls have begun."""
    first_opener: tuple[str, ...] = ()
    """The same, but only at the start of the answer, because it could be ordinary text."""
    before: tuple[str, ...] = ("",)
    call: tuple[str, ...]
    between: str = "\n"
    after: str = ""
    parallel: bool = True
    text_after: bool = False
    """Words may follow the calls. Otherwise the reply ends with them."""
    values: str = "json"
    """With "json" the arguments are one JSON object. Else each is an `argument`: "raw", "python" or "quoted"."""
    argument: str = ""
    separator: str = ""
    quote: str = ""
    ends: tuple[str, ...] = ()
    """Tokens that end a reply with calls, whether or not the checkpoint lists them."""
    ids: str = ""
    """The form that the template needs the ids of earlier calls in."""

    def __post_init__(self) -> None:
        if self.values not in ("json", "raw", "python", "quoted"):
            raise ValueError(f"values must be json, raw, python or quoted, not {self.values!r}")
        if not self.call or not all(_in_order(call, "{name}", "{arguments}") for call in self.call):
            raise ValueError("call must hold {name} and then {arguments}, once each")
        if (self.values == "json") == _in_order(self.argument, "{key}", "{value}"):
            raise ValueError("argument must hold {key} and then {value}, and needs values to be raw, python or quoted")
        if self.values != "json" and not all(call.partition("{arguments}")[2].strip() for call in self.call):
            raise ValueError("call must have something after {arguments} that ends them")
        if self.values == "raw" and not self.argument.partition("{value}")[2].strip():
            raise ValueError("argument must have something after {value} that ends it")
        if (self.values == "quoted") != bool(self.quote):
            raise ValueError('quote goes with values = "quoted"')
        if self.text_after and (self.first_opener or not self.opener):
            raise ValueError("text_after needs an opener, and no first_opener")
        openers = [opener.strip() for opener in (*self.opener, *self.first_opener)]
        starts = [(before + call).lstrip() for before in self.before for call in self.call]
        if not openers or not all(one and any(start.startswith(one) for start in starts) for one in openers):
            raise ValueError("give an opener or a first_opener, and let each be how `before` and `call` begin")


@dataclass(frozen=True)
class Formats:
    reasoning: tuple[ReasoningFormat, ...] = ()
    calls: tuple[CallFormat, ...] = ()
    response_template: dict[str, Any] | None = None


@functools.cache
def known() -> Formats:
    return _read(Path(__file__).with_name("known.toml"))


def names_of(kind: str) -> list[str]:
    return sorted({RESPONSE_TEMPLATE, *(name for one in getattr(known(), kind) for name in one.names)})


def named(kind: str, name: str) -> Formats:
    """The formats of one kind, "calls" or "reasoning", that a name means. A file may also have the other kind."""
    if name in (names := names_of(kind)):
        found: Any = tuple(one for one in getattr(known(), kind) if name in one.names)
        return Formats(**{kind: found})
    if not name.endswith((".toml", ".json")):
        meant = nearest(name, names)
        remedy = (
            f"did you mean {meant!r}?" if meant else f"use one of {', '.join(names)}, or describe it in a .toml file"
        )
        raise ConfigError(f"no format of {kind} is named {name!r}; {remedy}")
    formats = _read(Path(name).expanduser())
    if not getattr(formats, kind) and not formats.response_template:
        raise ConfigError(f"{name} describes no {kind}; give it a [{kind}] table")
    return formats


def first_named(kind: str, name: str) -> Any:
    return getattr(named(kind, name), kind)[0]


def _read(path: Path) -> Formats:
    try:
        text = path.read_text(encoding="utf-8-sig")
        given = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
        if not isinstance(given, dict):
            raise ValueError("it must hold an object")
        if "fields" in given:
            return Formats(response_template=given)
        if unknown := given.keys() - {"reasoning", "calls"}:
            raise ValueError(f"its keys belong in a [calls] or a [reasoning] table, and {min(unknown)!r} is outside")
        return Formats(_each(ReasoningFormat, given.get("reasoning", [])), _each(CallFormat, given.get("calls", [])))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read a reply format from {path}: {error}") from error


Format = TypeVar("Format", bound=ReasoningFormat | CallFormat)


def _each(kind: type[Format], tables: Any) -> tuple[Format, ...]:
    return tuple(_one(kind, table) for table in (tables if isinstance(tables, list) else [tables]))


def _one(kind: type[Format], table: Any) -> Format:
    if not isinstance(table, dict):
        raise ValueError("calls and reasoning must be tables")
    keys = {field.name: field.type for field in fields(kind)}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key not in keys:
            raise ValueError(f"there is no key {key!r}; there are {', '.join(keys)}")
        if (needed := keys[key]) in (str, bool):
            values[key] = value
            fits = type(value) is needed
        else:
            values[key] = tuple(value) if isinstance(value, list) else (value,)
            fits = {*map(type, values[key])} <= {str}
        if not fits:
            raise ValueError(f"{key} must be {'true or false' if needed is bool else 'text'}, not {value!r:.60}")
    if missing := [field.name for field in fields(kind) if field.default is MISSING and field.name not in table]:
        raise ValueError(f"the key {missing[0]!r} is missing")
    return kind(**values)


def _in_order(pattern: str, first: str, second: str) -> bool:
    return pattern.count(first) == pattern.count(second) == 1 and pattern.index(first) < pattern.index(second)
