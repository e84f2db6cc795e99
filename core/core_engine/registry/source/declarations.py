"""The library calls that a plugin declares, read from its source."""

import ast
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from core_engine.contracts.libraries import LibraryCall
from core_engine.registry.source.module import last_name
from core_engine.registry.source.outline import parse


def declared_calls(root: Path) -> tuple[list[LibraryCall], list[str]]:
    """In a module's file or under a package's folder: the calls, and the places of those that cannot be read."""
    calls, unreadable = [], []
    for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
        try:
            source = file.read_bytes()
            if b"LibraryCall" not in source:
                continue
            statements = parse(decode_source(source))
        except (OSError, SyntaxError, ValueError):
            continue  # importing it will give the better message
        nodes = [node for statement in statements for node in ast.walk(statement)]
        names = {
            node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name == "LibraryCall"
        }
        constants = module_constants(statements)
        for node in nodes:
            if isinstance(node, ast.Call) and last_name(node.func) in {"LibraryCall", *names}:
                try:
                    calls.append(declaration(node, constants))
                except (ValueError, TypeError, RecursionError):
                    unreadable.append(f"{file}, line {node.lineno}")
    return calls, unreadable


def module_constants(statements: list[ast.stmt]) -> dict[str, ast.expr]:
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                constants[name] = value
    return constants


def declaration(node: ast.Call, constants: Mapping[str, ast.expr]) -> LibraryCall:
    keywords = {str(word.arg): _value(word.value, constants) for word in node.keywords}
    call = LibraryCall(*(_value(arg, constants) for arg in node.args), **keywords)
    if not (isinstance(call.keywords, tuple) and isinstance(call.positional, int) and ":" in call.target):
        raise ValueError(call)
    return call


def _value(node: ast.expr, constants: Mapping[str, ast.expr]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in constants:
            return _value(constants[name], constants)
        case ast.BinOp(left, ast.Add(), right):
            return _value(left, constants) + _value(right, constants)
        case ast.JoinedStr(parts):
            return "".join(_value(p.value if isinstance(p, ast.FormattedValue) else p, constants) for p in parts)
        case ast.Tuple(items) | ast.List(items):
            runs = (_value(i.value, constants) if isinstance(i, ast.Starred) else [_value(i, constants)] for i in items)
            return tuple(value for run in runs for value in run)
    raise ValueError(node)
