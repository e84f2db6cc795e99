"""An image in a prompt."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from core_engine.contracts.step import IntArray


@dataclass(frozen=True, kw_only=True, eq=False)
class PlacedImage:
    key: bytes
    """A digest of its content and the request's salt."""
    places: IntArray
    """Which of the prompt's tokens are its rows, in order."""
    inputs: Callable[[], Mapping[str, Any]]
    """For the tower. They are too large for every waiting request to hold, so they may have to be made again."""
    cached_inputs: Callable[[], Mapping[str, Any] | None]
    """The same, if that takes no time."""
    positions: IntArray | None = None
    """[axes, rows], for multimodal rope."""
    rope_shift: int = 0
    """What is added to the positions of the text after it."""

    @property
    def span(self) -> range:
        return range(int(self.places[0]), int(self.places[-1]) + 1)
