"""What an expression can stand for, besides the modules and definitions of `source`."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from enum import Enum, auto

from core_engine.contracts.libraries import LibraryCall
from core_engine.registry.drift.scopes import Scope
from core_engine.registry.source.module import Module
from core_engine.registry.source.names import Definition


class Unknown(Enum):
    VALUE = auto()


@dataclass(frozen=True)
class Instance:
    cls: Definition
    exact: bool
    """False if it may be of a subclass, as `self` and an annotated parameter may."""


@dataclass(frozen=True)
class AnyClass:
    """A class or one derived from it, as a classmethod's `cls` is."""

    cls: Definition


@dataclass(frozen=True)
class Super:
    cls: Definition


@dataclass(frozen=True)
class Method:
    function: Definition
    receiver: Instance | AnyClass | Super | Definition


@dataclass(frozen=True)
class Partial:
    """The result of this call to `functools.partial`."""

    call: ast.Call
    scope: Scope


@dataclass(frozen=True)
class Standard:
    """A built-in, or a name in the standard library."""

    name: str


@dataclass(frozen=True)
class Opaque:
    """Something of a library's that source does not show."""

    module: str
    name: str
    reason: str = "cannot be read from source"
    exists: bool = False


@dataclass(frozen=True)
class Absent:
    """A name that is not in its holder's source. It may yet be made at run time."""

    holder: Module | Definition | Instance | AnyClass | Super
    name: str
    is_certain: bool = True


Value = (
    Module | Definition | Instance | AnyClass | Super | Method | Partial | LibraryCall | Standard | Opaque | Absent
) | Unknown
Values = tuple[Value, ...]
"""Alternatives. `None` is not among them, since nothing is done with it."""

UNKNOWN: Values = (Unknown.VALUE,)


def class_of(holder: Definition | Instance | AnyClass | Super) -> Definition:
    return holder if isinstance(holder, Definition) else holder.cls


def is_exact(holder: Definition | Instance | AnyClass | Super) -> bool:
    return holder.exact if isinstance(holder, Instance) else not isinstance(holder, AnyClass)
