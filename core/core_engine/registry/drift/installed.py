"""An installed package's uses of its libraries, kept between starts for as long as no file that was read changes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache as once
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_engine.loaders import files
from core_engine.registry import cache
from core_engine.registry.drift.uses import Use
from core_engine.registry.source.files import ModuleFile, installed_file, installed_modules, installed_path, top_of

if TYPE_CHECKING:
    from core_engine.registry.drift.survey import Survey

Stamp = list[Any]


class InstalledPackage:
    def __init__(self, name: str) -> None:
        self.name = name
        self._read: dict[str, tuple[str, Stamp]] = {}
        """The modules of libraries that the survey has asked for: each one's file, if it has one, and its stamp."""
        self._stamps: dict[tuple[str, str], Stamp] = {}
        self._uses: dict[tuple[str, ...], list[Use]] = {}

    def uses(self, entries: Sequence[str] = ()) -> list[Use]:
        """In these modules and those that they import; without any, in the whole package."""
        if (uses := self.recall(entries)) is None:
            modules = self._survey.reachable(entries) if entries else self._survey.package.modules()
            uses = self._uses[tuple(entries)] = self._survey.uses(modules)
            cache.write(self._key(entries), {"read": self._read, "uses": [vars(use) for use in uses]})
        return uses

    def recall(self, entries: Sequence[str] = ()) -> list[Use] | None:
        """`uses`, if that takes no survey."""
        kept = None if tuple(entries) in self._uses else cache.read(self._key(entries))
        if kept and all(self._stamp(module, path) == stamp for module, (path, stamp) in kept["read"].items()):
            self._uses[tuple(entries)] = [Use(**fields) for fields in kept["uses"]]
        return self._uses.get(tuple(entries))

    @cached_property
    def _survey(self) -> Survey:
        # A warm start does not pay for importing these.
        from core_engine.registry.drift.package import Package
        from core_engine.registry.drift.survey import Survey

        return Survey(Package([self.name], self._file, installed_modules), {})

    @cached_property
    def _source(self) -> str:
        root = installed_path(self.name)
        return cache.key(root, sources=[root] if root else [])

    def _key(self, entries: Sequence[str]) -> str:
        return cache.key("uses", self.name, list(entries), self._source, _analyser())

    def _file(self, module: str) -> ModuleFile | None:
        file = installed_file(module)
        if top_of(module) != self.name:
            path = file.path if file else ""
            self._read[module] = path, self._stamp(module, path)
        return file

    def _stamp(self, module: str, path: str) -> Stamp:
        """Where a module is found, if that may change by itself, and the state of its file and its stub."""
        if (module, path) not in self._stamps:
            stamp: Stamp = [str(installed_path(module))] if not path or "." not in module else []
            folder, name = os.path.split(path)
            for file in (path, os.path.join(folder, f"{name.partition('.')[0]}.pyi")) if path else ():
                stamp += files.stamp(file)
            self._stamps[module, path] = stamp
        return self._stamps[module, path]


@once
def _analyser() -> str:
    registry = Path(__file__).parents[1]
    return cache.key(sources=[registry / "drift", registry / "source", registry / "parameters.py"])
