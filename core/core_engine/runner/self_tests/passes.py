"""The trials that these backends have passed on this device. Models share those that they have in common."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.hooks import CONTRACTS, Kind
from core_engine.contracts.worker import Worker
from core_engine.registry import Registry, cache
from core_engine.registry.source.files import installed_path

_MOST_KEPT = 8192
_CORE = Path(__file__).parents[2]
_OWN_SOURCES = (_CORE / "contracts", _CORE / "trials", Path(__file__).parent)


class Passes:
    def __init__(self, registry: Registry, backends: Sequence[tuple[Kind, str]], worker: Worker) -> None:
        plugins = [registry.find(kind, name) for kind, name in backends]
        described = [
            (one.kind, one.descriptor.implementation, sorted(one.descriptor.features), one.descriptor.options)
            for one in plugins
        ]
        sources = {source for kind, name in backends for source in _sources(kind, registry.load(kind, name))}
        sources.update(source for one in plugins for source in _editable_libraries(one.descriptor))
        self._key = cache.key(
            *("self-test", described, _installed(), worker.fingerprint(), worker.spec.dtype),
            sources=[*_OWN_SOURCES, *sorted(sources)],
        )
        self._passed = dict.fromkeys(cache.read(self._key) or ())

    def __contains__(self, trial: str) -> bool:
        return _digest(trial) in self._passed

    def add(self, trial: str) -> None:
        self._passed[_digest(trial)] = None

    def save(self) -> None:
        """With those that another process has saved meanwhile."""
        cache.write(self._key, [*dict.fromkeys(cache.read(self._key) or ()) | self._passed][-_MOST_KEPT:])


def _digest(trial: str) -> str:
    return hashlib.blake2b(trial.encode(errors="replace"), digest_size=12).hexdigest()


def _installed() -> list[str]:
    """The name and version of everything, since a backend may reach a library that it does not declare."""
    return sorted({info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")})


def _editable_libraries(descriptor: Descriptor) -> Iterator[Path]:
    """Their code changes under one version."""
    for path in (installed_path(library.module) for library in descriptor.libraries if library.capability is None):
        if path is not None and {"site-packages", "dist-packages"}.isdisjoint(path.resolve().parts):
            yield path


def _sources(kind: Kind, implementation: type) -> Iterator[Path]:
    """The whole package of the class, and of each backend that it derives from."""
    packages = {
        base.__module__.partition(".")[0] for base in implementation.__mro__ if issubclass(base, CONTRACTS[kind])
    }
    for module in map(sys.modules.get, packages - {"core_engine"}):
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        yield from map(Path, filter(None, places))
