"""Plugins that could be installed. The built-in ones list them, and the core uses the list only for advice."""

from importlib import metadata

from core_engine.contracts.descriptor import SeparatePlugin
from core_engine.contracts.hooks import Kind
from core_engine.registry.report import CORE_DISTRIBUTION

ENTRY_POINT_GROUP = "core_engine.catalogue"


def separate_plugins(kind: Kind) -> dict[str, SeparatePlugin]:
    """By name, whether or not they are installed."""
    entries = metadata.distribution(CORE_DISTRIBUTION).entry_points.select(group=ENTRY_POINT_GROUP)
    return {plugin.name: plugin for entry in entries for plugin in entry.load() if plugin.kind == kind}
