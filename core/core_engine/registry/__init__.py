"""Finding plugins, checking them against the core and their libraries, and choosing among them."""

from core_engine.registry.registry import Registry, discover
from core_engine.registry.selection import Choices, choose_backends

__all__ = ["Choices", "Registry", "choose_backends", "discover"]
