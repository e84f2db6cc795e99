"""What a function does to its **kwargs before it passes them on."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from core_engine.registry.source.module import last_name
from core_engine.registry.source.outline import Function

Spelling = Callable[[ast.expr], set[str] | None]
"""The keys that a variable may stand for, or that a helper may touch. None if there is no telling."""
Reads = Callable[[ast.Call, ast.arg], bool]
"""Whether a helper leaves alone the dictionary that it is given."""

READERS = frozenset(
    {"bool", "copy", "deepcopy", "dict", "len", "list", "print", "repr", "set", "sorted", "str", "tuple"}
)
"""Functions that leave a dictionary as it is."""
READING_METHODS = ("get", "items", "keys", "values", "copy")


@dataclass
class Edits:
    taken: set[str] = field(default_factory=set)
    put: set[str] = field(default_factory=set)


def is_parameter(node: ast.AST, parameter: ast.arg | None) -> bool:
    return parameter is not None and isinstance(node, ast.Name) and node.id == parameter.arg


def forwards_keywords(function: Function, call: ast.Call) -> bool:
    return any(word.arg is None and is_parameter(word.value, function.args.kwarg) for word in call.keywords)


def edits_before(function: Function, call: ast.Call, spelling: Spelling, reads: Reads) -> Edits | None:
    """The keys that it takes out and those that it puts in, or None if source does not name them."""
    kwargs, edits = function.args.kwarg, Edits()
    by_helper: set[ast.AST] = set()
    for node in _may_precede(function, call):
        match node:
            case ast.Call(ast.Attribute(holder, "pop" | "setdefault" as how), [key, *_]) if is_parameter(
                holder, kwargs
            ):
                sides = [edits.taken if how == "pop" else edits.put]
            case ast.Subscript(holder, key, ast.Del() | ast.Store() as how) if is_parameter(holder, kwargs):
                sides = [edits.taken if isinstance(how, ast.Del) else edits.put]
            case ast.Call(ast.Attribute(holder, "update" | "clear" | "popitem")) if is_parameter(holder, kwargs):
                return None
            case ast.Assign([target], ast.Call() as helper) if _is_given(helper, kwargs):
                by_helper |= {target, helper} if is_parameter(target, kwargs) else set()
                continue
            case ast.Name(ctx=ast.Store()) if is_parameter(node, kwargs) and node not in by_helper:
                return None
            case ast.Call() if kwargs and _is_given(node, kwargs) and node.lineno <= (call.end_lineno or 0):
                if node not in by_helper and reads(node, kwargs):
                    continue
                key, sides = node, [edits.taken, edits.put]
            case _:
                continue
        if (keys := {str(key.value)} if isinstance(key, ast.Constant) else spelling(key)) is None:
            return None
        for side in sides:
            side |= keys
    return edits


def only_reads(helper: Function, call: ast.Call, dictionary: ast.arg, reads: Reads) -> bool:
    """`call` gives `dictionary` to `helper`, and `reads` answers for the helpers that this hands it to in turn."""
    positional = helper.args.posonlyargs + helper.args.args
    named = {arg.arg: arg for arg in positional + helper.args.kwonlyargs}
    given = [*zip(positional, call.args, strict=False), *((named.get(w.arg or ""), w.value) for w in call.keywords)]
    match [parameter for parameter, argument in given if is_parameter(argument, dictionary)]:
        case [ast.arg() as own] if not any(isinstance(argument, ast.Starred) for argument in call.args):
            pass
        case _:
            return False
    nodes = [node for statement in helper.body for node in ast.walk(statement)]
    tests = {node.test for node in nodes if isinstance(node, ast.If)}
    for parent in nodes:
        match parent:
            case ast.Call() if _is_given(parent, own):
                is_harmless = reads(parent, own)
            case ast.Attribute(holder, method) if is_parameter(holder, own):
                is_harmless = method in READING_METHODS
            case ast.Subscript(_, _, ast.Load()) | ast.Call() | ast.keyword() | ast.Compare() | ast.UnaryOp():
                is_harmless = True
            case ast.If() | ast.For() | ast.comprehension() | ast.FormattedValue():
                is_harmless = True
            case _:
                is_harmless = parent in tests or not any(
                    is_parameter(child, own) for child in ast.iter_child_nodes(parent)
                )
        if not is_harmless:
            return False
    return True


def _is_given(call: ast.Call, kwargs: ast.arg | None) -> bool:
    """Whether the call gets the dictionary itself, and so can change it."""
    given = [*call.args, *(word.value for word in call.keywords if word.arg)]
    return last_name(call.func) not in READERS and any(is_parameter(argument, kwargs) for argument in given)


def _may_precede(node: ast.AST, call: ast.Call) -> Iterator[ast.AST]:
    """The nodes under `node`, but for branches that return without making the call."""
    yield node
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.If(test, [*_, ast.Return() | ast.Raise()] as body, otherwise):
            if not body[0].lineno <= call.lineno <= (body[-1].end_lineno or 0):
                children = [test, *otherwise]
    for child in children:
        yield from _may_precede(child, call)
