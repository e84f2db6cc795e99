"""Finding an installed module's source without importing it."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class ModuleFile:
    source: bytes | None
    """None for a compiled module."""
    is_package: bool
    stub: bytes | None = None
    path: str = ""
    """Empty for a folder without an `__init__`, which any distribution may add to."""


Finder = Callable[[str], ModuleFile | None]
Lister = Callable[[str], Iterable[str]]
"""Gives a package's name and those of all the modules under it."""


def top_of(module: str) -> str:
    return module.partition(".")[0]


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def installed_path(module: str) -> Path | None:
    """A module's file or a package's folder. Unlike importlib, it does not import the packages on the way."""
    return next(_places(module), None)


def installed_file(module: str) -> ModuleFile | None:
    path = installed_path(module)
    if path is None:
        return None
    is_package = path.is_dir()
    file = path / "__init__.py" if is_package else path
    stem = file.with_name(file.name.partition(".")[0])
    stub = _content(f"{stem}.pyi") or _content(f"{stem}/__init__.pyi")
    if is_package and not file.is_file() and not any(path.glob("__init__.*")):
        return ModuleFile(b"", True)
    return ModuleFile(_content(str(file)) if file.suffix == ".py" else None, is_package, stub, str(file))


def installed_modules(package: str) -> list[str]:
    modules = {package: None}
    for root in _places(package):
        for parent, folders, names in os.walk(root):
            folders[:] = sorted(name for name in folders if name.isidentifier() and name != "__pycache__")
            prefix = ".".join([package, *Path(parent).relative_to(root).parts])
            stems = sorted(name[:-3] for name in names if name.endswith(".py") and name[:-3].isidentifier())
            modules |= dict.fromkeys(prefix if stem == "__init__" else f"{prefix}.{stem}" for stem in stems)
    return list(modules)


def _places(module: str) -> Iterator[Path]:
    """A package may lie in several folders, as an editable install with a compiled part does."""
    top, *rest = module.split(".")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None or spec.submodule_search_locations is None:
        yield from [Path(spec.origin or top)] if spec and not rest else []
        return
    bare = []
    for folder in spec.submodule_search_locations:
        path = os.path.join(folder, *rest)
        files = (path + suffix for suffix in ((".py", *EXTENSION_SUFFIXES, ".pyc", ".pyi") if rest else ()))
        if os.path.isfile(f"{path}/__init__.py"):
            yield Path(path)
        elif file := next(filter(os.path.isfile, files), None):
            yield Path(file)
        elif os.path.isdir(path):
            bare.append(Path(path))
    yield from bare


def _content(file: str) -> bytes | None:
    return Path(file).read_bytes() if os.path.isfile(file) else None
