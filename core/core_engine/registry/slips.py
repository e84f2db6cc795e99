"""Names that a plugin has probably misspelt. They stop nothing, as a newer core may know them."""

import inspect
from collections.abc import Iterator
from types import CodeType

from core_engine.contracts import features
from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.hooks import CONTRACTS, PROJECT, Kind
from core_engine.spelling import misspelt, nearest

_FEATURES = frozenset(value for name, value in vars(features).items() if name.isupper() and isinstance(value, str))


def unknown_hook(name: str) -> str:
    meant = nearest(name.removeprefix(f"{PROJECT}_"), CONTRACTS, likeness=0.75)
    advice = f"did you mean {PROJECT}_{meant}?" if meant else "it may be of a newer core-engine"
    return f"its hook {name} is not known, and is never called; {advice}"


def feature_slips(descriptor: Descriptor) -> Iterator[str]:
    """A worker's `Capture` may bring a feature of any name, so only those near one of ours count."""
    for feature in sorted(descriptor.features - _FEATURES):
        if meant := nearest(feature, sorted(_FEATURES - descriptor.features)):
            yield f"its feature {feature!r} is not known; did you mean {meant!r}?"


def method_slips(kind: Kind, cls: type) -> Iterator[str]:
    """Methods that nothing calls, each named nearly as one of the contract's that the plugin has not written."""
    own = [base for base in cls.__mro__[:-1] if not base.__module__.startswith("core_engine.")]
    public = [name for name, _ in inspect.getmembers(CONTRACTS[kind], inspect.isroutine) if not name.startswith("_")]
    functions = {
        name: function
        for base in reversed(own)
        for name, member in vars(base).items()
        if inspect.isfunction(function := getattr(member, "__func__", member))
    }
    called = {name for function in functions.values() for name in _names_in(function.__code__)}
    for base in own:
        for name in sorted(vars(base).keys() & functions.keys() - called - {*public}):
            if not name.startswith("_") and (meant := misspelt(name, set(public) - vars(base).keys())):
                yield f"{base.__name__}.{name}() is never called; did you mean {meant}()?"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
