"""The plugins' own options: from declarations to keywords, and from the values given to each class."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from types import MappingProxyType
from typing import Any

from core_engine.config.aliases import ALIASES
from core_engine.config.args import EngineArgs, checked_value
from core_engine.contracts.descriptor import Descriptor
from core_engine.contracts.options import Option
from core_engine.registry.report import Plugin


def keyword(descriptor: Descriptor, option: Option) -> str:
    return re.sub(r"\W", "_", f"{descriptor.name}_{option.name}".lower())


def by_keyword(plugins: Iterable[Plugin]) -> dict[str, Option]:
    """Plugins of one name and several kinds may share an option."""
    return {keyword(p.descriptor, option): option for p in plugins for option in p.descriptor.options}


def checked(name: str, option: Option, value: object) -> Any:
    return checked_value(name, value, option.type, option.choices, option.minimum)


def validated(descriptor: Descriptor, option: Option) -> Option:
    name = keyword(descriptor, option)
    if not option.name.isidentifier() or option.type not in (bool, int, float, str):
        raise ValueError(f"the option {option.name!r} needs an identifier for a name, and bool, int, float or str")
    if name in {*(field.name for field in fields(EngineArgs)), *ALIASES["LLM"]}:
        raise ValueError(f"the option {option.name!r} would be written {name}, which is an engine argument")
    plain = {field.name: getattr(option, field.name) for field in fields(Option)}
    plain["choices"] = tuple(map(option.type, option.choices))
    plain["default"] = None if option.default is None else checked(name, option, option.default)
    return Option(**plain)


def with_values(plugin: Plugin, given: Mapping[str, object]) -> Plugin:
    """What was given takes the place of each default."""
    descriptor, options = plugin.descriptor, []
    for option in descriptor.options:
        name = keyword(descriptor, option)
        options.append(replace(option, default=checked(name, option, given[name])) if name in given else option)
    return replace(plugin, descriptor=replace(descriptor, options=tuple(options))) if options else plugin


def configured(cls: type, options: Sequence[Option]) -> type:
    """A subclass, since two engines in one process may give one plugin different values."""
    if not options:
        return cls
    values = MappingProxyType({option.name: option.default for option in options})
    return type(cls.__name__, (cls,), {"options": values, "__module__": cls.__module__})


def idle_options(installed: Iterable[Plugin], used: Iterable[Plugin], given: Iterable[str]) -> Iterator[str]:
    owners = {name: plugin for plugin in installed for name in by_keyword([plugin])}
    for name in sorted(set(given) - by_keyword(used).keys()):
        yield f"{name} has no effect, as {owners.get(name, 'its plugin')} is not in use"
