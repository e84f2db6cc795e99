"""From a caller's keywords to checked arguments, the plugins' own among them."""

from dataclasses import fields
from typing import Any

from core_engine.config import aliases
from core_engine.config.args import EngineArgs
from core_engine.contracts.errors import ConfigError
from core_engine.registry.options import by_keyword, checked
from core_engine.registry.registry import discover
from core_engine.spelling import nearest


def engine_args(**options: Any) -> EngineArgs:
    """Plugins are asked only for a keyword that the core does not know."""
    known = {*(field.name for field in fields(EngineArgs)), *aliases.ALIASES["LLM"]}
    own = options.pop("plugin_options", None) or {}
    if not isinstance(own, dict):
        raise ConfigError(f"plugin_options must be a dict, not {own!r}")
    if unknown := [*own, *(name for name in options if name not in known)]:
        declared, given, own = by_keyword(discover().plugins), own | options, own.copy()
        prefixed = {option.name: keyword for keyword, option in declared.items()}
        for name in unknown:
            if name in declared:
                options.pop(name, None)
                own[name] = None if given[name] is None else checked(name, declared[name], given[name])
            elif (meant := nearest(name, declared) or prefixed.get(name)) or name in own:
                raise ConfigError(f"no plugin has an option {name!r}" + (f"; did you mean {meant!r}?" if meant else ""))
    values = {name: value for name, value in sorted(own.items()) if value is not None}
    return aliases.engine_args(**options, plugin_options=values or None)
