"""The releases of a library that suit the core and every plugin at once, so that no remedy breaks another."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core_engine.contracts.libraries import Library
from core_engine.registry.drift.requirements import Demand, demands_under
from core_engine.registry.remedies import install_library, switch_off, working_releases
from core_engine.registry.report import CORE_DISTRIBUTION, Plugin


class Ranges:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._plugins = plugins
        self.separate = sorted({plugin.origin.distribution for plugin in plugins} - {CORE_DISTRIBUTION})

    @cached_property
    def required(self) -> list[Demand]:
        """Every `Requires-Dist` from the core and the plugins downwards."""
        return demands_under([CORE_DISTRIBUTION, *self.separate])

    def install(
        self, library: Library, *, instead_of: str | None = None, uninstall: Sequence[str] = (), afresh: bool = False
    ) -> str:
        """`instead_of` is a release that does not fit, and that pip would keep if the ranges allowed it."""
        if canonicalize_name(library.distribution) == CORE_DISTRIBUTION:  # no index has it
            return "install releases of core-engine and of the plugin that were made for each other"
        ranges = self._ranges(library)
        wanted = _common(*ranges.values())
        with suppress(InvalidVersion):
            if instead_of is not None and wanted.contains(Version(instead_of), prereleases=True):
                ranges["the calls into it"] = SpecifierSet(f"!={Version(instead_of).public}")
                wanted = _common(*ranges.values())
        if _is_satisfiable(wanted):
            return install_library(library, wanted, uninstall=uninstall, afresh=afresh)
        pairs = (
            pair for pair in combinations(ranges, 2) if not _is_satisfiable(_common(*map(ranges.__getitem__, pair)))
        )
        rivals = sorted(next(pairs, ranges))
        remedy = f"no release of {library.distribution} satisfies {' and '.join(f'{r} ({ranges[r]})' for r in rivals)}"
        ways_out = [switch_off(rival) for rival in rivals if rival in self.separate]
        return f"{remedy}; do without a plugin: {' or '.join(ways_out)}" if ways_out else remedy

    def _ranges(self, library: Library) -> dict[str, SpecifierSet]:
        """By the distribution that asks. Another plugin has no say over a library that it can run without."""
        name = canonicalize_name(library.distribution)
        asked = [(one.distribution, one.requirement.specifier) for one in self.required if one.name == name]
        asked += [
            (plugin.origin.distribution, working_releases(other))
            for plugin in self._plugins
            for other in plugin.descriptor.libraries
            if canonicalize_name(other.distribution) == name
            if other == library or not (other.capability or other.one_of)
        ]
        ranges: dict[str, SpecifierSet] = {}
        for asker, wanted in asked:
            if wanted:
                ranges[asker] = _common(wanted, ranges.get(asker, wanted))
        return ranges


def _common(*ranges: SpecifierSet) -> SpecifierSet:
    return SpecifierSet(",".join(sorted({str(bound) for one in ranges for bound in one})))


def _is_satisfiable(wanted: SpecifierSet) -> bool:
    """If any version is inside, so is one at a bound, just past it, or past the series that it names."""
    candidates = ["0"]
    for bound in wanted:
        with suppress(InvalidVersion):
            version = Version(bound.version.removesuffix(".*"))
            *series, last = version.release
            following = ".".join(map(str, [*series, last + 1]))
            candidates += [str(version), f"{version.base_version}.0.0.0.1", f"{version.epoch}!{following}"]
    return any(wanted.contains(candidate, prereleases=True) for candidate in candidates)
