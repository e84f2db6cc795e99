"""Distributions as sources of modules: installed ones, and archives that stand in for them."""

import json
import re
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from packaging.utils import canonicalize_name

from core_engine.registry.source.archive import Archive
from core_engine.registry.source.files import (
    ModuleFile,
    installed_file,
    installed_modules,
    installed_path,
    is_within,
    top_of,
)


class Environment:
    """What is installed, as it would be with these archives in place of their installed releases."""

    def __init__(self, archives: Sequence[Archive] = ()) -> None:
        self.archives = archives

    def file(self, module: str) -> ModuleFile | None:
        if archive := self._archive_with(module):
            return archive.file(module)
        is_above = any(is_within(package, module) for archive in self.archives for package in archive.packages)
        return installed_file(module) or (ModuleFile(b"", True) if is_above else None)

    def modules(self, package: str) -> list[str]:
        archive = self._archive_with(package)
        return archive.modules(package) if archive else installed_modules(package)

    def version(self, distribution: str) -> str | None:
        for archive in self.archives:
            if canonicalize_name(archive.distribution) == canonicalize_name(distribution):
                return archive.version
        found = installed_distribution(distribution)
        return found.version if found else None

    def provider(self, module: str) -> str | None:
        """The distribution that has this top-level module."""
        for archive in self.archives:
            if module in map(top_of, archive.packages):
                return archive.distribution
        if (namesake := installed_distribution(module)) and installed_path(module):
            return canonicalize_name(namesake.name)
        return next((canonicalize_name(found.name) for found, tops in self._tops if module in tops), None)

    def release(self, module: str) -> str:
        """Such as "torch 2.13.0"."""
        distribution = self.provider(module)
        return f"{distribution} {self.version(distribution)}" if distribution else module

    @cached_property
    def _tops(self) -> list[tuple[metadata.Distribution, set[str]]]:
        """`metadata.packages_distributions` takes a second beside torch, as it makes a path of every file."""
        listed = ((one, one.read_text("top_level.txt") or one.read_text("RECORD")) for one in metadata.distributions())
        return [(one, set(re.findall(r"(?m)^(\w+)(?:$|/.*\.py,|\.(?:py|.*so),)", text or ""))) for one, text in listed]

    def _archive_with(self, module: str) -> Archive | None:
        return next((a for a in self.archives if any(is_within(module, package) for package in a.packages)), None)


def installed_distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None) if name else None


def packages_of(distribution: metadata.Distribution) -> list[str]:
    """Its outermost packages and modules. An editable install lists no files, so it is asked in other ways."""
    files = [file for file in distribution.files or () if file.suffix == ".py"]
    found = {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}
    found = {name for name in found if all(map(str.isidentifier, name.split("."))) and "_editable_" not in name}
    if project := _editable_project(distribution):
        folders = [Path(entry) for entry in sys.path if Path(entry).is_relative_to(project)]
        folders = [folder for folder in folders if "site-packages" not in folder.parts and folder != project]
        found |= {init.parent.name for folder in folders for init in folder.glob("*/__init__.py")}
    if project or not found:
        found |= {*(distribution.read_text("top_level.txt") or "").split(), distribution.name.replace("-", "_")}
        found |= {top_of(entry.module) for entry in distribution.entry_points}
    outermost = (name for name in found if not any(name[:at] in found for at, c in enumerate(name) if c == "."))
    return sorted(name for name in outermost if installed_path(name))


def _editable_project(distribution: metadata.Distribution) -> Path | None:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return Path(url2pathname(urlparse(origin["url"]).path)) if origin.get("dir_info", {}).get("editable") else None
