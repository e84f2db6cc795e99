"""llama.cpp's GBNF as Lark.

llguidance parses it. Its own Lark is not used, because that makes lexemes of some rules, and a lexeme never gives a
character back: after `ws ::= [ \\n]*`, no `"\\n"` could ever follow.
"""

import re
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as syntax

from core_engine.contracts.errors import RequestError

_FIRST_RULE = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]++\s*+::=")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


def lark_of(text: str) -> str:
    try:
        rules = syntax.GrammarParser().parse(_ESCAPE.sub(_simpler_escape, text))
        return _Writer(rules).lark()
    except RecursionError:
        raise RequestError("the GBNF grammar is nested too deeply; move inner groups to rules of their own") from None
    except IndexError:
        raise RequestError("the GBNF grammar cannot be read: it ends inside an escape") from None
    except (syntax.GbnfToLarkError, ValueError) as error:
        raise RequestError(f"the GBNF grammar cannot be read: {error}") from error


def _simpler_escape(escape: re.Match[str]) -> str:
    """The parser drops the leading zeros of `\\u00e9`, and does not know `\\-`."""
    if digits := escape[1] or escape[2]:
        code = int(digits, 16)
        return f"\\x{code:02x}" if code < 256 else chr(code)
    return "\\x2d" if escape[0] == "\\-" else escape[0]


class _Writer:
    """Writes one lexeme if no rule is recursive, which is quick, and else a lexeme for each character."""

    def __init__(self, rules: dict[str, syntax.RuleNode]) -> None:
        self._rules = rules
        self._uses: dict[str, set[str]] = {}
        waiting = ["root"]
        while waiting:
            if (name := waiting.pop()) not in rules:
                raise ValueError(f"it has no rule named {name!r}")
            if name not in self._uses:
                self._uses[name] = _references(rules[name])
                waiting += sorted(self._uses[name])
        try:
            TopologicalSorter(self._uses).prepare()
            self._regular = True
        except CycleError:
            self._regular = False
        self._names = {name: f"{'R' if self._regular else 'r'}{number}" for number, name in enumerate(self._uses)}

    def lark(self) -> str:
        lines = [f"{new}: {self._write(self._rules[name].alternatives)}" for name, new in self._names.items()]
        return "\n".join([f"start: {self._names['root']}", *lines])

    def _write(self, node: syntax.ASTNode) -> str:
        match node:
            case syntax.RuleRefNode(name=name):
                return self._names[name]
            case syntax.LiteralNode(value=value):
                characters = [_escaped(character) for character in _CHARACTER.findall(value)]
                return "/" + ("" if self._regular else "/ /").join(characters) + "/" if characters else '""'
            case syntax.RegexNode(rx=rx):
                return "/(?s:.)/" if rx == "." else _character_class(rx[1:-1])
            case syntax.RepetitionNode(node=inner, min_times=low, max_times=high):
                if high is not None and high < low:
                    raise ValueError(f"the repetition {{{low},{high}}} ends below its start")
                return '""' if high == 0 else f"({self._write(inner)}){{{low},{high or ''}}}"
            case syntax.AlternativeNode(alternatives=options):
                written = " | ".join(map(self._write, options))
                return f"({written})" if len(options) > 1 else written
        return " ".join(map(self._write, node.children())) or '""'


def _references(node: syntax.ASTNode) -> set[str]:
    if isinstance(node, syntax.RuleRefNode):
        return {node.name}
    return {name for child in node.children() for name in _references(child)}


def _character_class(inside: str) -> str:
    negated = inside.startswith("^")
    waiting, written = _CHARACTER.findall(inside[negated:])[::-1], ""
    while waiting:
        written += _escaped(waiting.pop())
        if len(waiting) > 1 and waiting[-1] == "-":
            written += waiting.pop() + _escaped(waiting.pop())
    if not written:
        return "/(?s:.)/" if negated else r"/[^\s\S]/"
    return f"/[{'^' * negated}{written}]/"


def _escaped(spelling: str) -> str:
    if spelling.startswith("\\x"):
        return spelling
    character = _CONTROLS.get(spelling[1], spelling[1]) if len(spelling) > 1 else spelling
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"
