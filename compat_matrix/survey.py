"""Comparing real releases with what the installed plugins declare."""

import sys
from collections.abc import Iterable
from typing import Any

from core_engine.contracts.libraries import Library
from core_engine.registry import Registry
from core_engine.registry.libraries import compare_calls
from core_engine.registry.report import Plugin
from core_engine.registry.source.archive import Archive
from core_engine.registry.source.names import Sources
from packaging.version import Version

from compat_matrix.index import Index


def user_of(registry: Registry, distribution: str) -> tuple[Plugin, Library] | None:
    users = ((plugin, library) for plugin in registry.plugins for library in plugin.descriptor.libraries)
    return next((user for user in users if user[1].distribution == distribution), None)


def declaration(registry: Registry, plugin: Plugin, library: Library) -> dict[str, Any]:
    """All that the results depend on. When it changes, they are out of date."""
    calls = registry.checker.calls(plugin, library)
    return {
        "plugin": f"{plugin.kind}:{plugin.name}",
        "supported": library.versions,
        "broken": [{"versions": b.versions, "beside": b.beside, "reason": b.reason} for b in library.broken],
        "calls": sorted(f"{c.target}({', '.join([*'_' * c.positional, *sorted(c.keywords)])})" for c in calls),
    }


def survey(registry: Registry, index: Index, distribution: str, versions: Iterable[str]) -> dict[str, Any]:
    user = user_of(registry, distribution)
    if user is None:
        raise SystemExit(f"no installed plugin uses {distribution}\n  fix: pip install --no-deps ./plugins/engine-*")
    links = index.links(distribution)
    wanted = {Version(Version(version).public) for version in versions}
    if absent := wanted - links.keys():
        raise SystemExit(f"pip's index has no {distribution} {', '.join(map(str, sorted(absent)))} for this machine")
    releases = {}
    for version in sorted({*wanted, max(version for version in links if not version.is_prerelease)}):
        print(f"{distribution} {version}", file=sys.stderr)
        sources = Sources(Archive(index.download(links[version])).file)
        comparisons = compare_calls(registry.checker.calls(*user), sources)
        releases[str(version)] = {
            "mismatches": [phrase for comparison in comparisons for phrase in comparison.mismatches],
            "unverified": [phrase for comparison in comparisons for phrase in comparison.doubts],
        }
    return declaration(registry, *user) | {"releases": releases}
