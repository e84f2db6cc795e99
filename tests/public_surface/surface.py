"""All that callers and plugins may rely on, as one flat mapping from a name to its facts.

A member is "owner.member", and an argument, field or flag is "owner(name)".
"""

import argparse
import dataclasses
import inspect
import tempfile
from functools import cached_property
from pathlib import Path
from typing import get_type_hints

import core_engine
from core_engine import plugin, testing
from core_engine.cli.main import build_parser
from core_engine.config.aliases import ALIASES
from core_engine.config.args import EngineArgs
from core_engine.contracts import hooks
from core_engine.contracts.growth import FEATURE_ARGUMENTS, FEATURE_METHODS
from core_engine.registry.report import DISABLE_VARIABLE
from core_engine.server.app import build_app
from core_engine.server.settings import ServerSettings
from fastapi.routing import APIRoute
from pydantic import BaseModel

from tests.tiny import tiny_checkpoint

PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def current():
    surface = {}
    for key, facts in (*python_names(), *engine_arguments(), *commands(), *routes()):
        surface.setdefault(key, {}).update(facts)
    return dict(sorted(surface.items()))


def python_names():
    for module in (core_engine, plugin, testing):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in vars(hooks):
        if name.startswith(f"{hooks.PROJECT}_"):
            yield from describe(f"hook {name}", getattr(hooks, name))
    for (kind, feature), methods in FEATURE_METHODS.items():
        for method in methods:
            yield f"core_engine.plugin.features.{feature.upper()}({kind}.{method})", {"abstract": True}
    for (kind, method), claimed in FEATURE_ARGUMENTS.items():
        for feature in claimed:
            yield f"core_engine.plugin.features.{feature.upper()}({kind}.{method} takes {feature})", {"abstract": True}
    yield "entry-point group", {"value": hooks.ENTRY_POINT_GROUP}
    yield f"environment {DISABLE_VARIABLE}", {}


def describe(key, value):
    if inspect.ismodule(value):
        for name in getattr(value, "__all__", None) or filter(str.isupper, vars(value)):
            yield from describe(f"{key}.{name}", getattr(value, name))
    elif inspect.isclass(value):
        yield from _class(key, value)
    elif inspect.isfunction(value):
        yield key, {}
        yield from _arguments(key, inspect.signature(value).parameters.values())
    else:
        fixed = isinstance(value, str | int) and not key.lower().strip("_").endswith("version")
        yield key, {"value": value} if fixed else {}


def _class(key, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if issubclass(base, BaseException)]
    yield key, _facts(contract=inspect.isabstract(cls), bases=bases)
    if dataclasses.is_dataclass(cls):
        yield from ((f"{key}.{field.name}", {}) for field in dataclasses.fields(cls) if field.name[0] != "_")
    if inspect.isfunction(cls.__init__) or issubclass(cls, tuple):
        yield from _arguments(key, inspect.signature(cls).parameters.values())
    inherited = dir(tuple) + dir(Exception)
    for name in dir(cls):
        if (name.startswith("_") and name not in PROTOCOL_METHODS) or name in inherited:
            continue
        static, member = inspect.getattr_static(cls, name), f"{key}.{name}"
        if isinstance(static, property | cached_property) or not callable(function := getattr(cls, name)):
            yield member, {}
            continue
        manner = type(static).__name__ if isinstance(static, classmethod | staticmethod) else "method"
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            manner = f"async {manner}"
        yield member, _facts(manner=manner, abstract=getattr(function, "__isabstractmethod__", False))
        if name not in PROTOCOL_METHODS:
            parameters = list(inspect.signature(function).parameters.values())
            yield from _arguments(member, parameters[inspect.isfunction(static) :])


def _arguments(key, parameters):
    for position, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{key}({'*' if p.kind == p.VAR_POSITIONAL else '**'})", {}
        else:
            facts = {"required": True} if p.default is p.empty else _default(p.default)
            yield f"{key}({p.name})", facts | ({} if p.kind == p.KEYWORD_ONLY else {"position": position})


def _default(value):
    return {"default": repr(value)} if isinstance(value, str | int | float | tuple | None) else {}


def _facts(**facts):
    return {name: value for name, value in facts.items() if value}


def engine_arguments():
    for field in dataclasses.fields(EngineArgs):
        facts = {"required": True} if field.default is dataclasses.MISSING else _default(field.default)
        yield f"core_engine.LLM({field.name})", facts | _facts(choices=list(field.metadata.get("choices", ())))
    callers = {"generate": "LLM.generate", "beam_search": "LLM.beam_search", "pooling": "LLM.embed"}
    for caller, aliases in ALIASES.items():
        yield from ((f"core_engine.{callers.get(caller, caller)}({name})", {}) for name in aliases)


def commands():
    [parsers] = [action.choices for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in parsers.items():
        yield f"core-engine {command}", {}
        positionals = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            required = action.required and action.nargs not in ("?", "*", argparse.REMAINDER)
            facts = _facts(required=required, choices=list(action.choices or ()))
            if action.option_strings:
                facts |= {"manner": "switch"} if action.nargs == 0 else {}
                facts |= _default(action.default) if action.default not in (None, argparse.SUPPRESS) else {}
            for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                yield f"core-engine {command}({name})", facts


def routes():
    with tempfile.TemporaryDirectory() as folder:
        llm = core_engine.AsyncLLM(str(tiny_checkpoint(Path(folder))), num_gpu_blocks_override=64)
        try:
            app = build_app(llm, ServerSettings(model_names=("tiny",)))
        finally:
            llm.close()
    for route in (route for route in app.routes if isinstance(route, APIRoute)):
        bodies = [t for t in get_type_hints(route.endpoint).values() if type(t) is type(BaseModel)]
        for method in route.methods:
            yield f"{method} {route.path}", {}
            for name, field in (item for body in bodies for item in body.model_fields.items()):
                yield f"{method} {route.path}({field.alias or name})", _facts(required=field.is_required())
