"""Which installed library an import failed in. It is often not the one that was asked for."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from core_engine.contracts.errors import PluginError
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.requirements import Demand, demands_under, requirements_of
from core_engine.registry.remedies import pip
from core_engine.registry.report import CORE_DISTRIBUTION, Finding, explain
from core_engine.registry.source.files import top_of


def broken_library(error: BaseException, *besides: str) -> Finding | None:
    """The one whose module was running at the root of `error`, unless that is one of these top-level modules."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    module = top_of(frames[-1].f_globals.get("__name__", "")) if frames else ""
    environment = Environment()
    name = environment.provider(module) if module not in ("", "__main__", "core_engine", *besides) else None
    if name is None or name == CORE_DISTRIBUTION:
        return None
    message = f"{environment.release(module)} fails at import: {type(error).__name__}: {error}"
    reinstall = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    for demand in (Demand(name, requirement) for requirement in requirements_of(name)):
        if not demand.admits(version := environment.version(demand.name)):
            message += f"; {demand.unmet_by(version)}"
            reinstall = []
    if name in {demand.name for demand in demands_under([CORE_DISTRIBUTION])}:
        return Finding("incompatible", message, pip("install", *reinstall, f"{name}=={environment.version(name)}"))
    if "torch" in {requirement.name for requirement in requirements_of(name)}:
        message += f"; it may be built for another torch than this {environment.version('torch')}"
    return Finding("incompatible", f"{message}; the core does not need it", pip("uninstall", "-y", name))


@contextmanager
def naming_broken_libraries() -> Iterator[None]:
    """transformers imports its parts as they are used, so a broken library shows as a fault of whatever was read."""
    try:
        yield
    except Exception as error:
        if problem := broken_library(error):
            raise PluginError("\n  ".join(explain([problem]))) from error
        raise
