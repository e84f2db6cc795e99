"""A forward pass as a list of calls on buffers that never move, so that a worker can record it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor


class Buffer:
    """Rows for the largest step. A call is given as many of them as its step has."""

    def __init__(self, whole: Tensor, root: Buffer | None = None) -> None:
        self.whole, self.root = whole, root or self
        self._rows = whole
        self._count = len(whole)
        self._views: dict[Hashable, Buffer] = {}

    @property
    def width(self) -> int:
        return self.whole.shape[-1]

    @property
    def first_column(self) -> int:
        return int(self.whole.storage_offset() - self.root.whole.storage_offset())

    def rows(self, count: int) -> Tensor:
        if count != self._count:  # layers share buffers, so a step slices each only once
            self._count, self._rows = count, self.whole[:count]
        return self._rows

    def columns(self, start: int, stop: int) -> Buffer:
        """Of the last dimension."""
        return self._view((start, stop), self.whole[..., start:stop])

    def split(self, *widths: int) -> list[Buffer]:
        return [self.columns(sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(widths))]

    def heads(self, head_dim: int) -> Buffer:
        """As [tokens, heads, head_dim]."""
        return self._view(head_dim, self.whole.unflatten(1, (-1, head_dim)))

    def _view(self, key: Hashable, whole: Tensor) -> Buffer:
        return self._views.setdefault(key, Buffer(whole, self.root))


class Call(NamedTuple):
    function: Callable[..., None]
    positional: tuple[Buffer, ...]
    buffers: dict[str, Buffer]
    constants: dict[str, Any]


def run(calls: Iterable[Call], count: int) -> None:
    for function, positional, buffers, constants in calls:
        rows = {name: buffer.rows(count) for name, buffer in buffers.items()}
        function(*[buffer.rows(count) for buffer in positional], **rows, **constants)


def roots(calls: Iterable[Call]) -> set[Buffer]:
    return {buffer.root for call in calls for buffer in (*call.positional, *call.buffers.values())}
