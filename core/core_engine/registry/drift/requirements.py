"""A distribution's `Requires-Dist` against what is installed."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core_engine.registry.drift.distributions import installed_distribution


@dataclass(frozen=True)
class Demand:
    distribution: str
    """The one that makes it."""
    requirement: Requirement

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    def admits(self, version: str | None) -> bool:
        """None is no release at all. A version that is no number cannot be held to a range."""
        with suppress(InvalidVersion):
            return version is not None and self.requirement.specifier.contains(Version(version), prereleases=True)
        return True

    def unmet_by(self, version: str | None) -> str:
        found = f"this is {self.name} {version}" if version else "it is not installed"
        return f"{self.distribution} requires {self.name}{self.requirement.specifier}, and {found}"


def requirements_in(lines: Iterable[str]) -> Iterator[Requirement]:
    """Those that hold on this machine without any extra."""
    for line in lines:
        with suppress(ValueError):  # also of a marker that cannot be evaluated, as on a kernel "6.8.0-45-generic"
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                yield requirement


def requirements_of(distribution: str) -> list[Requirement]:
    found = installed_distribution(distribution)
    return list(requirements_in((found and found.requires) or ()))


def demands_under(distributions: Iterable[str]) -> list[Demand]:
    """What these require, and what those require in turn."""
    demands, names = [], [str(canonicalize_name(name)) for name in dict.fromkeys(distributions)]
    for name in names:  # it grows
        for requirement in requirements_of(name):
            demands.append(demand := Demand(name, requirement))
            if demand.name not in names:
                names.append(demand.name)
    return demands
