"""Environments that hold the lowest versions which the pyproject.toml files allow."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT, *(file.parent for file in sorted(ROOT.glob("plugins/*/pyproject.toml")))]
PROJECTS = [tomllib.loads((folder / "pyproject.toml").read_text()) for folder in FOLDERS]
OURS = [project["project"]["name"] for project in PROJECTS]
NEED_A_GPU = {"flash-attn", "flashinfer-python"}


def floors_of(lines):
    """Each library's floor. A line may leave it out where another gives it, but two may not differ."""
    found = {}
    for requirement in map(Requirement, lines):
        name = canonicalize_name(requirement.name)
        if name not in {*OURS, *NEED_A_GPU} and applies(requirement):
            versions = {clause.version for clause in requirement.specifier if clause.operator in (">=", "~=", "==")}
            found[name] = found.get(name, set()) | versions
    if unclear := {name: sorted(versions) for name, versions in found.items() if len(versions) != 1}:
        raise ValueError(f"each library needs one lowest version, but the pyproject.toml files give {unclear}")
    return {name: version for name, (version,) in found.items()}


def applies(requirement, extra=""):
    return not requirement.marker or requirement.marker.evaluate({"extra": extra})


def extras(wanted):
    tables = (project["project"].get("optional-dependencies", {}) for project in PROJECTS)
    return [line for table in tables for name, lines in table.items() if wanted(name) for line in lines]


TO_RUN = floors_of(line for project in PROJECTS for line in project["project"]["dependencies"])
TO_BUILD = floors_of(line for project in PROJECTS for line in project["build-system"]["requires"])
OPTIONAL = floors_of(extras(lambda name: name not in ("test", "lint")))
TEST_TOOLS = extras(lambda name: name == "test")


def over_this_one(folder):
    """Borrows torch and our own packages, which take long to get. Returns the interpreter and its pins."""
    python = empty(folder / "env")
    # Links to these alone: the other packages here would lend their entry points and optional imports.
    # They lie outside the new environment, where pip uninstalls nothing.
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for distribution in map(metadata.distribution, {*OURS, *with_dependencies("torch")}):
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__", *os.listdir(borrowed)}:
            (borrowed / entry).symlink_to(distribution.locate_file(entry))
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
    pins = {name: version for name, version in TO_RUN.items() if name != "torch"}
    install(python, "torch", *pinned(pins), *TEST_TOOLS)
    return python, pins


def from_source(folder):
    """Borrows nothing, and builds with the lowest build tools. Returns the interpreter and its pins."""
    python = empty(folder / "env")
    pins = TO_RUN | OPTIONAL
    install(python, *pinned(pins), *TEST_TOOLS, "accelerate")  # for transformers to read back what we write
    (folder / "build.txt").write_text("\n".join(pinned(TO_BUILD)))
    install(python, "--build-constraint", folder / "build.txt", "--no-deps", *FOLDERS)
    return python, pins


def with_dependencies(name, extras=()):
    yield name
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if any(applies(requirement, extra) for extra in ("", *extras)):
            yield from with_dependencies(requirement.name, requirement.extras)


def empty(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def pinned(pins):
    return [f"{name}=={version}" for name, version in pins.items()]


def activated(python):
    # pip compiles nothing here, as little of it is ever imported, so the first import has to keep its bytecode.
    return os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": ""}


def install(python, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *arguments], env=activated(python), check=True)
