"""Holds nested dataclasses to their own annotations, and says where one departs from them."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

Check = Callable[[Any], str | None]
"""Gives the path to a fault and the fault, as in ".part.heads is 4.0, and must be int"."""

_STAND_INS: dict[type, tuple[type, ...]] = {float: (float, int), bool: (bool, int, NoneType)}
"""What configurations hold in such a field, and does no harm."""


def type_fault(value: Any) -> str | None:
    cls: Any = type(value)
    return _check_for(cls)(value)


@cache
def _check_for(annotation: Any) -> Check:
    """Annotations are read once, since a large model has thousands of fields."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    literals = [value for option in options if get_origin(option) is Literal for value in get_args(option)]
    others = {get_origin(option) or option: option for option in options if get_origin(option) is not Literal}
    plain = tuple(
        kind for cls in others if cls is not tuple and not is_dataclass(cls) for kind in _STAND_INS.get(cls, (cls,))
    )
    records = tuple(cls for cls in others if is_dataclass(cls))
    names = [*map(repr, literals), *("None" if cls is NoneType else cls.__name__ for cls in others)]

    def check(value: Any) -> str | None:
        if isinstance(value, plain) or (isinstance(value, str) and value in literals):
            return None
        cls: Any = type(value)
        if cls in records:
            for name, check_field in _fields_of(cls):
                if fault := check_field(getattr(value, name)):
                    return f".{name}{fault}"
            return None
        if isinstance(value, tuple) and tuple in others:
            return _items_fault(value, get_args(others[tuple]))
        shown = repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
        return f" is {shown}, and must be {' or '.join(names)}"

    return check


@cache
def _fields_of(cls: Any) -> list[tuple[str, Check]]:
    hints = get_type_hints(cls, localns={"Tensor": object})  # the contracts name it without importing torch
    return [(field.name, _check_for(hints[field.name])) for field in fields(cls)]


def _items_fault(items: tuple[Any, ...], annotations: tuple[Any, ...]) -> str | None:
    if annotations[-1] is ...:
        checks = [_check_for(annotations[0])] * len(items)
    elif len(checks := [_check_for(annotation) for annotation in annotations]) != len(items):
        return f" has {len(items)} items, and must have {len(checks)}"
    for index, item in enumerate(items):
        if fault := checks[index](item):
            return f"[{index}]{fault}"
    return None
