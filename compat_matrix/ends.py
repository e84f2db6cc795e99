"""Runs tests with the lowest and the newest release of a library's range, each in an environment over this one."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from datetime import date
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from core_engine.registry import Registry
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from compat_matrix.index import Index
from compat_matrix.table import FOLDER, Json

RECIPES = tomllib.loads((FOLDER / "ends.toml").read_text("utf-8-sig"))
_PRINT_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


def declared_ranges(registry: Registry) -> dict[str, Json]:
    """Those of the plugins' libraries, and of the core's that have a recipe."""
    ours = (line for line in map(Requirement, metadata.requires("core-engine") or ()) if line.name in RECIPES)
    ranges: dict[str, Json] = {line.name: {"supported": str(line.specifier), "users": ["core"]} for line in ours}
    for name, plugin in sorted(((f"{one.kind}:{one.name}", one) for one in registry.plugins), key=lambda pair: pair[0]):
        for library in plugin.descriptor.libraries:
            ranges.setdefault(library.distribution, {"supported": library.versions, "users": []})["users"].append(name)
    return ranges


def find_ends(registry: Registry, index: Index) -> dict[str, Json]:
    ranges = declared_ranges(registry)
    for distribution, entry in ranges.items():
        allowed = sorted(SpecifierSet(entry["supported"]).filter(index.links(distribution)))
        entry |= {"lowest": allowed[0].public, "newest": allowed[-1].public}
    return ranges


def run(distribution: str, version: str, user: str) -> Json:
    """A line for runs.jsonl. A release that cannot be installed raises, and so is not recorded as a failure."""
    recipe = RECIPES[distribution]
    with TemporaryDirectory(prefix="compat") as folder:
        python = _over_this_one(Path(folder))
        wanted = [f"{distribution}=={version}", *recipe.get("beside", {}).get(version, ()), *recipe.get("pip", ())]
        pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--no-warn-conflicts", *wanted], check=True)
        names = list(dict.fromkeys([distribution, "torch", "transformers"]))
        versions = subprocess.check_output([python, "-c", _PRINT_VERSIONS, *names], text=True).split()
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "CORE_ENGINE_CACHE": folder}
        # A release that is hidden behind an older one still offers its pytest plugin, which the older one may lack.
        settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}
        environment = os.environ | settings | recipe.get("environment", {})
        done = subprocess.run([python, *shlex.split(recipe["python"])], cwd=FOLDER.parent, env=environment)
    return {
        "plugin": recipe.get("recorded_as", user),
        "versions": dict(zip(names, versions, strict=True)),
        "hardware": f"{platform.machine().replace('_', '-')} CPU{recipe.get('where', '')}",
        "passed": done.returncode == 0,
        "date": date.today().isoformat(),
        "command": f"python -m compat_matrix --run {distribution}",
    }


def _over_this_one(folder: Path) -> Path:
    """It sees this environment's packages behind its own, and pip uninstalls nothing outside it."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (site / "behind.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return folder / "bin" / "python"
