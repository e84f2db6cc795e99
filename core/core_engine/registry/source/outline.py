"""Parsing a module without its functions' bodies, which are nine tenths of the work and seldom needed."""

import ast
import re
import warnings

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
    def __init__(self, text: str) -> None:
        """Raises SyntaxError as `ast.parse` does."""
        self._bodies: dict[str, str] = {}
        try:
            self.statements = parse(_FUNCTION.sub(self._set_aside, text))
        except SyntaxError:
            self.statements = parse(text)

    def whole(self, function: Function) -> Function:
        match function.body:
            case [ast.Expr(ast.Name(key))] if key in self._bodies:
                try:
                    function.body = parse(f"if True:\n{self._bodies[key]}")
                except SyntaxError:
                    function.body = []
        return function

    def _set_aside(self, match: re.Match[str]) -> str:
        if match["header"] is None:
            return match[0]
        key = f"__body_{len(self._bodies)}__"
        self._bodies[key] = match["body"]
        return f"{match['header']}{match['indent']} {key}\n"


def parse(text: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):  # a library's invalid escape sequences are not our users' concern
        return ast.parse(text).body
