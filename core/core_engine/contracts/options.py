"""Settings of a plugin's own. Each becomes a keyword of `LLM` and a flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

Value = bool | int | float | str


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    """Users write the plugin's name before it: "tile_rows" of "demo" is `demo_tile_rows` and `--demo-tile-rows`."""
    type: type[Value]
    default: Value | None
    help: str
    choices: tuple[Value, ...] = ()
    minimum: float | None = None


class Configurable:
    options: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """By name, the value of each of the descriptor's options. Classmethods see them too."""
