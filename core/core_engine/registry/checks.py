"""Checks."""

import pkgutil

from core_engine.registry.report import Finding, Plugin, Report


class Checker:
    def __init__(self, plugins: list[Plugin]) -> None:
        self._plugins = plugins

    def read(self, plugin: Plugin, capability: str | None = None) -> Report:
        return Report(plugin=plugin)

    def load(self, plugin: Plugin, capability: str | None = None) -> tuple[type | None, list[Finding]]:
        try:
            return pkgutil.resolve_name(plugin.descriptor.implementation), []
        except Exception as error:
            return None, [Finding("incompatible", repr(error))]
