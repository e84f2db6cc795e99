"""From entry points to descriptors. This runs a plugin's hooks and imports nothing else of it."""

import pkgutil
from dataclasses import fields
from importlib import metadata
from typing import Any, get_args

import pluggy
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from core_engine.contracts import hooks
from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.libraries import Broken, Library
from core_engine.registry.options import validated
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.remedies import do_without
from core_engine.registry.report import BrokenEntry, Finding, Origin, Plugin
from core_engine.registry.slips import feature_slips, unknown_hook


def installed_origins() -> list[Origin]:
    """The built-in entry points, then the others by distribution."""
    origins, entries = [], metadata.entry_points(group=hooks.ENTRY_POINT_GROUP)
    described: dict[Any, Any] = {dist: dist.metadata for dist in {entry.dist for entry in entries} if dist}
    for entry in entries:
        about = described.get(entry.dist)
        name, version = (about and about.get(key) for key in ("Name", "Version"))
        distribution = canonicalize_name(name or entry.name)
        origins.append(Origin(name=entry.name, target=entry.value, distribution=distribution, version=version or ""))
    return sorted(origins, key=lambda origin: (not origin.built_in, origin.distribution, origin.name))


def run_hooks(origin: Origin) -> list[Plugin] | BrokenEntry:
    # A manager for each entry point tells whose descriptors these are, and confines a failing hook to its own plugin.
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    with PluginCode() as attempt:
        manager.register(pkgutil.resolve_name(origin.target), name=origin.name)
        hooked = [name for name, caller in vars(manager.hook).items() if _is_required(caller)]
        strangers = [unknown_hook(name) for name in hooked if not getattr(manager.hook, name).has_spec()]
        offered = [
            (kind, _validated(kind, descriptor))
            for kind in hooks.CONTRACTS
            for result in getattr(manager.hook, f"{hooks.PROJECT}_{kind}")()
            for descriptor in ([result] if isinstance(result, Descriptor) else result)
        ]
    if attempt.error is not None:
        return broken_entry(origin, f"failed: {attempt.description}")
    if strangers and not offered:
        return broken_entry(origin, f"offers nothing: {'; '.join(strangers)}")
    if not any(caller.get_hookimpls() for caller in vars(manager.hook).values()):
        return broken_entry(origin, "has no function marked with @hookimpl")
    return [
        Plugin(kind=kind, descriptor=descriptor, origin=origin, slips=(*strangers, *feature_slips(descriptor)))
        for kind, descriptor in offered
    ]


def _is_required(caller: pluggy.HookCaller) -> bool:
    return any(not implementation.optionalhook for implementation in caller.get_hookimpls())


def broken_entry(origin: Origin, what_happened: str) -> BrokenEntry:
    problem = Finding("incompatible", f"its entry point {origin.target} {what_happened}", do_without(origin))
    return BrokenEntry(origin=origin, problem=problem)


def _validated(kind: hooks.Kind, descriptor: Descriptor) -> Descriptor:
    """A copy made of the core's own classes, so that holding or unpickling it runs none of the plugin's code."""
    values = _fields_of(descriptor, Descriptor)
    module, _, name = descriptor.implementation.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        raise ValueError(f"implementation={descriptor.implementation!r} is not of the form 'package.module:Class'")
    if descriptor.name in ("", "auto"):
        raise ValueError(f"a backend cannot be named {descriptor.name!r}")
    if kind == "worker" and len(descriptor.devices) != 1:
        raise ValueError(f"worker {descriptor.name!r} must name exactly one device, not {descriptor.devices!r}")
    values["libraries"] = tuple(_validated_library(library) for library in descriptor.libraries)
    values["options"] = tuple(validated(descriptor, option) for option in descriptor.options)
    return Descriptor(**values)


def _validated_library(library: Library) -> Library:
    values = _fields_of(library, Library)
    values["broken"] = tuple(Broken(**_fields_of(broken, Broken)) for broken in library.broken)
    for versions in (library.versions, *(broken.versions for broken in library.broken)):
        SpecifierSet(versions)
    for beside in filter(None, (broken.beside for broken in library.broken)):
        Requirement(beside)
    if not all(part.isidentifier() for part in library.module.split(".")) or not library.distribution:
        raise ValueError(f"{library.distribution!r} with module {library.module!r} does not name a library")
    return Library(**values)


def _fields_of(value: object, cls: type) -> dict[str, Any]:
    if not isinstance(value, cls):
        raise TypeError(f"expected a {cls.__name__}, not {value!r}")
    values = {}
    for field in fields(cls):
        given = getattr(value, field.name)
        if isinstance(field.default, tuple | frozenset):
            if isinstance(given, str):
                raise TypeError(f"{cls.__name__}.{field.name} must be a collection, not the string {given!r}")
            given = type(field.default)(given)
            if strangers := [item for item in given if not isinstance(item, get_args(field.type)[0])]:
                raise TypeError(f"{cls.__name__}.{field.name} cannot hold {strangers[0]!r}")
        elif not isinstance(given, field.type):  # type: ignore[arg-type]
            raise TypeError(f"{cls.__name__}.{field.name} cannot be {given!r}")
        values[field.name] = given
    return values
