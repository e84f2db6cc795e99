"""Finding an installed module's source without importing it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class ModuleFile:
    source: bytes | None
    """None for a compiled module."""
    is_package: bool


Finder = Callable[[str], ModuleFile | None]


def installed_path(module: str) -> Path | None:
    """A module's file or a package's folder. Unlike importlib, it does not import the packages on the way."""
    top, *rest = module.split(".")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations is None:
        return None if rest else Path(spec.origin or top)
    for folder in spec.submodule_search_locations:
        path = Path(folder, *rest)
        files = [path.with_name(path.name + suffix) for suffix in (".py", *EXTENSION_SUFFIXES, ".pyc")] if rest else []
        if (path / "__init__.py").is_file():
            return path
        for candidate in (*files, path):
            if candidate.exists():
                return candidate
    return None


def installed_file(module: str) -> ModuleFile | None:
    path = installed_path(module)
    if path is None:
        return None
    is_package = path.is_dir()
    file = path / "__init__.py" if is_package else path
    if file.suffix == ".py" and file.is_file():
        return ModuleFile(file.read_bytes(), is_package)
    is_namespace = is_package and not any(path.glob("__init__.*"))
    return ModuleFile(b"" if is_namespace else None, is_package)
