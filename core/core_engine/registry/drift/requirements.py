"""A distribution's `Requires-Dist` against what is installed."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core_engine.registry.drift.distributions import Environment, installed_distribution


@dataclass(frozen=True)
class Unmet:
    requirement: Requirement
    version: str | None
    """None if it is not installed."""

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    def __str__(self) -> str:
        found = f"this is {self.name} {self.version}" if self.version else "it is not installed"
        return f"requires {self.name}{self.requirement.specifier}, and {found}"


def requirements_in(lines: Iterable[str]) -> Iterator[Requirement]:
    """Those that hold on this machine without any extra."""
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                yield requirement


def requirements_of(distribution: str) -> list[Requirement]:
    found = installed_distribution(distribution)
    return list(requirements_in(found and found.requires or ()))


def unmet(requirements: Iterable[Requirement], environment: Environment) -> Iterator[Unmet]:
    for requirement in requirements:
        version = environment.version(requirement.name)
        with suppress(InvalidVersion):
            if version is None or not requirement.specifier.contains(Version(version), prereleases=True):
                yield Unmet(requirement, version)
