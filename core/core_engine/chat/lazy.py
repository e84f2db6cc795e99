"""`functools.cached_property` without its lock.

In Python 3.11 all instances share that lock, so the event loop would wait for a thread that reads another's tools.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        made: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return made
