"""The core against its own libraries, by the checks that plugins get."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from subprocess import DEVNULL, PIPE, Popen

from packaging.utils import canonicalize_name

from core_engine.contracts.errors import EngineError, PluginError
from core_engine.registry.blame import broken_library
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.installed import InstalledPackage
from core_engine.registry.drift.requirements import Demand, demands_under, requirements_in
from core_engine.registry.drift.uses import Use
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.ranges import Ranges
from core_engine.registry.report import CORE_DISTRIBUTION, Finding, LibraryReport, explain, problems_in, warnings_in
from core_engine.registry.source.archive import Archive
from core_engine.registry.usage import IGNORE_VARIABLE, is_fault, library_report, unmet_demands, uses_against

logger = logging.getLogger(__name__)

PACKAGE = "core_engine"
SERVING = (PACKAGE, f"{PACKAGE}.cli.serve")
"""All that can run once the weights are loaded is imported from these."""
OPTIONAL = frozenset({"PIL"})
"""The libraries of the core's extras. pip holds them to no range unless the extra was asked for."""


@dataclass(frozen=True, kw_only=True)
class CoreReport:
    own: Sequence[Finding]
    libraries: Sequence[LibraryReport]

    @property
    def findings(self) -> list[Finding]:
        return [*self.own, *(finding for library in self.libraries for finding in library.findings)]


def core_uses() -> list[Use]:
    return InstalledPackage(PACKAGE).uses()


def read_core(uses: Sequence[Use], ranges: Ranges) -> CoreReport:
    environment = Environment()
    return CoreReport(own=_unmet(ranges.required, environment, ranges), libraries=_libraries(uses, environment, ranges))


def core_against(archive: Archive, ranges: Ranges) -> CoreReport | None:
    """How a release that is not installed would suit it. None if nothing that is installed asks for that library."""
    name, uses = canonicalize_name(archive.distribution), uses_against(PACKAGE, core_uses(), archive)
    demands = [demand for demand in ranges.required if demand.name == name]
    if not demands and not uses:
        return None
    environment = Environment([archive])
    its_own = [Demand(f"{name} {archive.version}", one) for one in requirements_in(archive.requirements)]
    versions = [(demand, environment.version(demand.name)) for demand in its_own]
    brought = [f"{one.unmet_by(had)}: pip would replace it" for one, had in versions if had and not one.admits(had)]
    own = [*_unmet(demands, environment, ranges), *(Finding("warning", message) for message in brought)]
    return CoreReport(own=own, libraries=_libraries(uses, environment, ranges))


def import_libraries(uses: Sequence[Use]) -> list[Finding]:
    """Every module of a library's that the core imports. It takes seconds, and may crash the process."""
    imports = (use for use in uses if use.kind == "import" and use.verdict == "verified")
    findings = []
    for module in sorted({use.target.partition(":")[0] for use in imports}):
        with PluginCode() as attempt:
            import_module(module)
        if attempt.error is not None:
            unblamed = Finding("incompatible", f"importing {module} failed: {attempt.description}")
            findings.append(broken_library(attempt.error) or unblamed)
    return list({finding.remedy or finding.message: finding for finding in reversed(findings)}.values())


@contextmanager
def checking_core(ranges: Ranges) -> Iterator[set[str]]:
    """Refuses a library that the core's calls do not fit, once the body has ended.

    Of the optional ones, only those count that the body adds to the set which it is given.
    The first survey takes longer than importing torch and transformers, so another process makes it meanwhile.
    """
    wanted: set[str] = set()

    def needed(uses: Sequence[Use]) -> list[Use]:
        return [use for use in uses if use.library not in OPTIONAL or use.library in wanted]

    if (uses := InstalledPackage(PACKAGE).recall(SERVING)) is not None:
        _refuse(needed(uses), ranges)
        yield wanted
        _refuse([use for use in uses if use.library in wanted], ranges)
        return
    command = [sys.executable, "-P", "-c", f"from {__name__} import print_faults; print_faults()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with Popen(command, env=environment, text=True, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as survey:
        try:
            yield wanted
        except Exception as error:
            if not isinstance(error, EngineError) or error.__cause__:  # drift would be its cause
                _refuse(needed(_faults_from(survey)), ranges)
            raise
        else:
            _refuse(needed(_faults_from(survey)), ranges)
        finally:
            survey.kill()


def print_faults() -> None:
    print(json.dumps([vars(use) for use in InstalledPackage(PACKAGE).uses(SERVING) if is_fault(use)]))


def _faults_from(survey: Popen[str]) -> list[Use]:
    printed, complaint = survey.communicate()
    if survey.returncode:
        logger.warning("the core's calls were not checked: %s", complaint.strip().rpartition("\n")[2] or "no reason")
        return []
    return [Use(**fields) for fields in json.loads(printed.splitlines()[-1])]


def _refuse(uses: Sequence[Use], ranges: Ranges) -> None:
    faults = list(filter(is_fault, uses))
    findings = CoreReport(own=(), libraries=_libraries(faults, Environment(), ranges)).findings
    if problems := problems_in(findings):
        way_out = f"or:  export {IGNORE_VARIABLE}=1, to start anyway"
        raise PluginError("\n  ".join([f"{CORE_DISTRIBUTION} cannot use its libraries", *explain(problems), way_out]))
    if warnings := warnings_in(findings):
        logger.info("%d of the core's calls are not as tested; `core-engine doctor` lists them", len(warnings))


def _libraries(uses: Sequence[Use], environment: Environment, ranges: Ranges) -> list[LibraryReport]:
    modules = sorted({use.library for use in uses})
    return [library_report(module, uses, environment, ranges) for module in modules if environment.file(module)]


def _unmet(demands: Sequence[Demand], environment: Environment, ranges: Ranges) -> list[Finding]:
    """A plugin answers for its own requirements, and what only its libraries require gets a warning."""
    needed = {CORE_DISTRIBUTION, *(demand.name for demand in demands_under([CORE_DISTRIBUTION]))}
    return [
        replace(finding, level="incompatible" if demand.distribution in needed else "warning")
        for demand in demands
        if demand.distribution not in ranges.separate
        for finding in unmet_demands([demand], environment, ranges)
    ]
