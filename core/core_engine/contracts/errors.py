"""Errors whose message is written for the user: what was found, what was needed and what to do."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

MERGE_THE_ADAPTER = "merge it into its base with peft's merge_and_unload(), and save the result in a new folder"


class EngineError(Exception):
    """The base of every error that the engine raises on purpose."""

    results: Sequence[Any] = ()
    """From a batch that had begun: each prompt's `RequestOutput`, or None where it failed."""
    errors: Mapping[int, "EngineError"] = MappingProxyType({})
    """From a batch that had begun: the error of each prompt that failed, by its index."""


class ConfigError(EngineError, ValueError):
    """An engine argument or a checkpoint cannot be used."""


class Unsupported(ConfigError):
    """An architecture plugin cannot describe this model. The message is what the model needs: "ALiBi"."""


def lacking(model_type: str, need: str) -> ConfigError:
    return ConfigError(f"the architecture '{model_type}' needs {need}, which core-engine does not implement")


class PluginError(EngineError):
    """A plugin does not fit the core, its library or the model."""


class SelfTestError(PluginError):
    """On its device, a backend raised or disagreed with the reference."""

    def __init__(self, message: str, kind: str = "", backend: str = "") -> None:
        super().__init__(message)
        self.kind, self.backend = kind, backend


class RequestError(EngineError, ValueError):
    """One request is refused. The engine goes on serving others."""


class NotFiniteError(RequestError):
    """The model's arithmetic came to NaN or infinity on one request."""


def is_out_of_memory(error: Exception) -> bool:
    import torch

    # torch's host allocator and the system's mmap say so only in words.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
