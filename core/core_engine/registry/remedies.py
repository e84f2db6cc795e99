"""Commands that put a problem right, ready to paste into a shell."""

import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from core_engine.contracts.libraries import Library
from core_engine.registry.report import DISABLE_VARIABLE, Origin, Plugin

INSTALL_DRIVER = "install the device's driver, or give the container access to it"
INSTALL_CUDA_TORCH = "use a torch that is built with CUDA"


def pip(*words: str) -> str:
    """Outside an activated environment, a bare `pip` would change another Python's packages."""
    found = shutil.which("pip")
    is_ours = found is not None and Path(found).parent == Path(sysconfig.get_path("scripts"))
    return shlex.join(["pip", *words] if is_ours else [sys.executable, "-m", "pip", *words])


def switch_off(name: str) -> str:
    return f"export {DISABLE_VARIABLE}=${DISABLE_VARIABLE},{shlex.quote(name)}"


def do_without(culprit: Plugin | Origin) -> str:
    """For a fault in the plugin itself, which no installed version of anything else can mend."""
    if isinstance(culprit, Plugin):
        return switch_off(f"{culprit.kind}:{culprit.name}")
    return switch_off(culprit.name if culprit.built_in else culprit.distribution)


def find_device(plugin: Plugin) -> str:
    return f"use a machine with a {' or '.join(plugin.descriptor.devices)} device, its driver and a torch built for it"


def install_program(program: str) -> str:
    """Programs that pip installs land beside Python, which is on PATH only in an activated environment."""
    scripts = sysconfig.get_path("scripts")
    if shutil.which(program, path=scripts):
        return f'export PATH={shlex.quote(scripts)}:"$PATH"'
    return f"install {program} and add its folder to PATH"


def working_releases(library: Library) -> SpecifierSet:
    wanted = SpecifierSet(library.versions)
    for broken in library.broken:
        if broken.beside is None:
            wanted &= _avoiding(SpecifierSet(broken.versions), wanted)
    return wanted


def install_library(
    library: Library, wanted: SpecifierSet, *, uninstall: Sequence[str] = (), afresh: bool = False
) -> str:
    options = shlex.split(library.pip_options)
    if afresh:  # without its dependencies, or pip would replace torch too
        options += ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    commands = [pip("install", *dict.fromkeys(options), f"{library.distribution}{wanted}")]
    if unmet := unmet_for_building(library):
        commands.insert(0, pip("install", *unmet))
    if uninstall:
        commands.insert(0, pip("uninstall", "-y", *uninstall))
    if library.companions:
        commands.append(pip("install", *library.companions))
    return " && ".join(commands)


def unmet_for_building(library: Library) -> list[str]:
    return [requirement for requirement in library.builds_beside if not is_installed(requirement)]


def is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    installed = next(iter(metadata.distributions(name=wanted.name)), None)
    return installed is not None and wanted.specifier.contains(installed.version, prereleases=True)


def _avoiding(broken: SpecifierSet, supported: SpecifierSet) -> str:
    """One specifier that keeps pip out of a broken range: past its end if that is supported, or else before it."""
    bounds = {specifier.operator: specifier.version for specifier in broken}
    if "==" in bounds:
        return f"!={bounds['==']}"
    for operator, opposite in (("<", ">="), ("<=", ">")):
        if operator in bounds and supported.contains(bounds[operator], prereleases=True):
            return opposite + bounds[operator]
    for operator, opposite in ((">=", "<"), ("~=", "<"), (">", "<=")):
        if operator in bounds:
            return opposite + bounds[operator]
    return ""
