"""A file's keys, checked as they are read. Those that nobody read are known, so none is ignored by mistake."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from core_engine.plugin import ConfigError

from engine_gguf.header import Strings

_REQUIRED: Any = object()
_LARGEST_SIZE = 1 << 20


class Metadata:
    """The keys under one prefix, such as "llama."."""

    def __init__(self, source: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.source, self._prefix = source, prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def under(self, prefix: str) -> "Metadata":
        named = {self._prefix + key: value for key, value in self._values.items()}
        return Metadata(self.source, named, self._prefix + prefix)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def _get(self, key: str, default: Any, kinds: Collection[type], needed: str) -> Any:
        self._read.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise ConfigError(f"'{self.source}' lacks the key {self._prefix}{key}\n  fix: convert the model again")
            return default
        if type(self._values[key]) not in kinds:
            raise self.invalid(key, needed)
        return self._values[key]

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, [str], "a string")

    def flag(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, [bool], "true or false")

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._get(key, default, [int, float], "a number")
        if key in self and not math.isfinite(value):
            raise self.invalid(key, "finite")
        return value

    def size(self, key: str, default: Any = _REQUIRED, *, least: int = 1, most: int = _LARGEST_SIZE) -> Any:
        value = self._get(key, default, [int], "a whole number")
        if key in self and not least <= value <= most:
            raise self.invalid(key, f"between {least} and {most:,}")
        return value

    def numbers(self, key: str, default: Any = _REQUIRED, *, count: int | None = None) -> Any:
        values = self._get(key, default, [list], "an array of numbers")
        if key in self and count not in (None, len(values)):
            raise self.invalid(key, f"an array of {count}")
        return values

    def strings(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, [Strings], "an array of strings")

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def by_layer(self, key: str, layers: int, default: Any = _REQUIRED) -> list[int]:
        """From one value for all, or an array. That may go on for layers which predict further tokens."""
        if not self.is_array(key):
            return [self.size(key, default, least=0)] * layers
        values = self.numbers(key)[:layers]
        if len(values) < layers or not all(isinstance(one, int) and 0 <= one <= _LARGEST_SIZE for one in values):
            raise self.invalid(key, f"a size for each of {layers} layers")
        return [int(one) for one in values]

    def only(self, key: str, *values: object) -> None:
        """The key may be left out, or have one of these values."""
        self._read.add(key)
        if key in self and self._values[key] not in values:
            raise self.unsupported(key)

    def skip(self, *keys: str) -> None:
        """These change no answer. One that ends in a dot stands for all keys under it."""
        groups = tuple(key for key in keys if key.endswith("."))
        self._read.update(keys, (key for key in self._values if key.startswith(groups)))

    def finish(self) -> None:
        if unread := self.unread():
            raise self.unsupported(unread[0])

    def invalid(self, key: str, needed: str) -> ConfigError:
        return ConfigError(f"{self._stated(key)}, which must be {needed}\n  fix: download or convert the model again")

    def unsupported(self, key: str, remedy: str = "give the model in transformers' format") -> ConfigError:
        return ConfigError(f"{self._stated(key)}, which engine-gguf does not implement\n  fix: {remedy}")

    def _stated(self, key: str) -> str:
        value = self._values.get(key)
        shown = f"{len(value):,} strings" if isinstance(value, Strings) else f"{value!r:.80}"
        return f"'{self.source}' sets {self._prefix}{key:.80} to {shown}"
