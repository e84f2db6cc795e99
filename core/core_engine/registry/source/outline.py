"""Parsing a module without its functions' bodies, which are nine tenths of the work and seldom needed."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import cast

from core_engine.collector import collector_paused

Function = ast.FunctionDef | ast.AsyncFunctionDef

_TEXT = "|".join(
    [rf"{q * 3}(?:[^{q}\\]++|\\[\s\S]|{q}(?!{q * 2}))*+{q * 3}|{q}(?:[^{q}\\\n]++|\\[\s\S])*+{q}" for q in "\"'"]
    + [r"#.*+"]
)
# A header on one line, or laid out as formatters do. A function written in any other way is parsed whole.
_HEADER = r"(?P<indent> *+)def \w++\((?:[^#\n]*|\n(?:(?P=indent) .*+\n)*+(?P=indent)\)[^#\n]*):\n"
_BODY = rf"(?:(?P=indent) (?:[^\n\"'#]++|{_TEXT})*+\n|\n)++"
# Strings and comments are matched first, so that nothing inside one is taken for a function.
_FUNCTION = re.compile(rf"{_TEXT}|(?<=\n)(?P<header>{_HEADER})(?P<body>{_BODY})")


class Outline:
    def __init__(self, text: str, *, whole: bool = False) -> None:
        """Raises SyntaxError as `ast.parse` does. Only a `whole` one has true line numbers."""
        self._bodies: dict[str, str] = {}
        self._wrappers: dict[Function, list[tuple[Function, ast.Call]]] = {}
        try:
            self.statements = parse(text if whole else _FUNCTION.sub(self._set_aside, text))
        except SyntaxError:
            self.statements = parse(text)

    def whole(self, function: Function) -> Function:
        match function.body:
            case [ast.Expr(ast.Name(key))] if key in self._bodies:
                try:
                    [block] = parse(f"if True:\n{self._bodies[key]}")
                    function.body = cast(ast.If, block).body
                except (SyntaxError, ValueError):
                    function.body = []
        return function

    def wrappers(self, decorator: Function) -> list[tuple[Function, ast.Call]]:
        """The functions inside a decorator that call the decorated one, each with that call."""
        if decorator not in self._wrappers:
            self._wrappers[decorator] = list(_wrappers(self.whole(decorator), frozenset()))
        return self._wrappers[decorator]

    def _set_aside(self, match: re.Match[str]) -> str:
        if match["header"] is None:
            return match[0]
        key = f"__body_{len(self._bodies)}__"
        self._bodies[key] = match["body"]
        return f"{match['header']}{match['indent']} {key}\n"


def own_calls(function: Function) -> list[ast.Call]:
    return [node for node in own_nodes(function) if isinstance(node, ast.Call)]


def own_nodes(function: Function) -> Iterator[ast.AST]:
    """Without what is inside the functions that it defines."""
    pending: list[ast.AST] = list(function.body)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Function | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def _wrappers(function: Function, decorated: frozenset[str]) -> Iterator[tuple[Function, ast.Call]]:
    """`decorated` holds the first parameter of each function around this one."""
    within = decorated | {arg.arg for arg in (function.args.posonlyargs + function.args.args)[:1]}
    for node in own_nodes(function):
        match node:
            case ast.Call(ast.Name(name)) if name in decorated:
                yield function, node
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield from _wrappers(node, within)


def parse(text: str) -> list[ast.stmt]:
    # A tree has no cycles, and a library's invalid escapes are not our users' concern.
    with collector_paused(), warnings.catch_warnings(action="ignore"):
        return ast.parse(text).body
