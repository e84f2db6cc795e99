"""How a plugin declares the libraries it needs and the calls it makes into them."""

import pkgutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from core_engine.contracts.errors import PluginError


@dataclass(frozen=True, kw_only=True)
class Broken:
    """Releases inside the supported range that are known not to work."""

    versions: str
    reason: str
    beside: str | None = None
    """A requirement, such as "transformers>=5". The releases are broken only where that is installed."""
    remedy: str | None = None
    """What to do, if not to install another release."""


@dataclass(frozen=True, kw_only=True)
class Library:
    distribution: str
    module: str
    """Its top-level import name."""
    versions: str = ""
    """The supported range, as a version specifier."""
    broken: tuple[Broken, ...] = ()
    former_names: tuple[str, ...] = ()
    """Names that the distribution was published under before."""
    pip_options: str = ""
    """What `pip install` needs besides the requirement, such as "--no-build-isolation"."""
    companions: tuple[str, ...] = ()
    """Requirements to install in a second command, where `pip_options` holds "--no-deps"."""
    builds_beside: tuple[str, ...] = ()
    """Requirements, such as "torch<2.14", without which pip cannot compile it. An installed copy is not judged."""
    capability: str | None = None
    """The one feature that needs this library. The backend does everything else without it."""
    programs: tuple[str, ...] = ()
    """Executables that it needs at run time, such as a compiler."""
    program_folders: tuple[str, ...] = ()
    """Where it looks for them besides PATH, such as "$CUDA_HOME/bin"."""
    one_of: str | None = None
    """Libraries with the same label stand in for each other: one that fits is enough. List the preferred first."""


@dataclass(frozen=True)
class LibraryCall:
    """A call into a library, declared at module level with literal arguments and then made through this object.

        plan = LibraryCall("flashinfer:BatchDecodeWithPagedKVCacheWrapper.plan", positional=1, keywords=("indptr",))
        plan(wrapper, indptr=indptr)

    Start-up reads the declaration from the plugin's source and compares it with the library's source.
    """

    target: str
    """A function, class or method, as "module:qualified.name"."""
    keywords: tuple[str, ...] = ()
    positional: int = 0
    """How many arguments go by position. A method's instance is the first."""

    @cached_property
    def _function(self) -> Any:
        return pkgutil.resolve_name(self.target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if undeclared := kwargs.keys() - self.keywords:
            raise PluginError(
                f"{self.target} was called with {sorted(undeclared)}, which its LibraryCall does not declare\n"
                "  fix: add them to its `keywords`, so that they are checked at start-up"
            )
        if len(args) != self.positional:
            raise PluginError(
                f"{self.target} was called with {len(args)} positional arguments, and its LibraryCall declares "
                f"{self.positional}\n  fix: declare positional={len(args)}"
            )
        return self._function(*args, **kwargs)
