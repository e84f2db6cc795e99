"""A whole distribution, installed or in an archive, against its libraries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement

from core_engine.contracts.errors import ConfigError
from core_engine.registry.drift import record
from core_engine.registry.drift.distributions import Environment, installed_distribution, packages_of
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.record import Record, record_text
from core_engine.registry.drift.requirements import requirements_in, requirements_of
from core_engine.registry.drift.survey import Survey
from core_engine.registry.drift.uses import Use
from core_engine.registry.source.archive import Archive
from core_engine.registry.source.files import installed_path, is_within


@dataclass(frozen=True, kw_only=True)
class Subject:
    distribution: str
    version: str
    packages: Sequence[str]
    requirements: Sequence[Requirement] = ()
    archive: Archive | None = None


def installed_subject(name: str) -> Subject:
    found = installed_distribution(name)
    if found is None:
        raise ConfigError(f"no distribution named {name!r} is installed\n  fix: install it, or give its wheel's path")
    return Subject(
        distribution=found.name, version=found.version, packages=packages_of(found), requirements=requirements_of(name)
    )


def archived_subject(archive: Archive) -> Subject:
    return Subject(
        distribution=archive.distribution,
        version=archive.version,
        packages=archive.packages,
        requirements=list(requirements_in(archive.requirements)),
        archive=archive,
    )


def examine(
    subject: Subject, environment: Environment, against: Sequence[Archive] = (), modules: Sequence[str] | None = None
) -> list[Use]:
    """With `against`, those archives take the place of their releases in `environment`. By default, every module."""
    if not against:
        return _survey(subject, environment, {}, modules)[0]
    # The releases that are there now count as tested, unless the package has a record of its own.
    has_earlier = any(environment.file(package) for archive in against for package in archive.packages)
    earlier = _survey(subject, environment, {}, modules)[1] if has_earlier else {}
    return _survey(subject, Environment([*against, *environment.archives]), earlier, modules)[0]


def write_record(subject: Subject, against: Sequence[Archive] = ()) -> list[Path]:
    """Into each of an installed distribution's packages."""
    folders = {name: path for name in subject.packages if (path := installed_path(name)) and path.is_dir()}
    if subject.archive or not folders:
        raise ConfigError(
            f"--record writes into a package's folder: install {subject.distribution} as an editable package"
        )
    uses, tested = _survey(subject, Environment(against), None, None)
    if fault := next((use for use in uses if use.verdict == "mismatched"), None):
        raise ConfigError(f"nothing is recorded, as a call does not fit: {fault.message} ({fault.place})")
    paths = []
    for package, folder in folders.items():
        paths.append(folder / f"{record.MODULE}.py")
        own = {site: entry for site, entry in tested.items() if is_within(site.partition(":")[0], package)}
        try:
            paths[-1].write_text(record_text(own), "utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {paths[-1]}: {error.strerror}") from error
    return paths


def _survey(
    subject: Subject, environment: Environment, earlier: Record | None, modules: Sequence[str] | None
) -> tuple[list[Use], Record]:
    """`earlier` is None to leave the package's own record aside too."""
    is_built = subject.archive is None or subject.archive.is_built
    package = Package(subject.packages, environment.file, environment.modules, is_built=is_built)
    survey = Survey(package, earlier)
    uses = survey.uses(package.modules() if modules is None else modules)
    releases = {library: environment.release(library) for library in {one.library for one in survey.tested.values()}}
    return uses, {site: replace(one, release=releases[one.library]) for site, one in survey.tested.items()}
