"""What a call passes, with the keys of the dictionaries that it unpacks."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from core_engine.registry.drift.inference import Inference
from core_engine.registry.drift.scopes import Assignment, Scope, Tree, end, start, within
from core_engine.registry.drift.values import Instance, Method, Standard
from core_engine.registry.source.forwarding import READERS, READING_METHODS
from core_engine.registry.source.module import last_name
from core_engine.registry.source.names import Definition

MAX_STEPS = 8

Place = tuple[ast.AST, Tree]


@dataclass(frozen=True)
class Arguments:
    positional: int = 0
    keywords: dict[str, Place] = field(default_factory=dict)
    """Those that some run of the call passes, each with the place that writes it."""
    possible: frozenset[str] = frozenset()
    """Those that it may pass or not."""
    more_positional: bool = False
    more_keywords: bool = False

    def __add__(self, other: Arguments) -> Arguments:
        return Arguments(
            self.positional + other.positional,
            self.keywords | other.keywords,
            self.possible | other.possible,
            self.more_positional or other.more_positional,
            self.more_keywords or other.more_keywords,
        )

    def __or__(self, other: Arguments) -> Arguments:
        """The one dictionary or the other."""
        return (self + other).doubting(self.keywords.keys() ^ other.keywords.keys())

    def doubting(self, names: Iterable[str]) -> Arguments:
        doubted = self.keywords.keys() & set(names)
        keywords = {name: place for name, place in self.keywords.items() if name not in doubted}
        return replace(self, keywords=keywords, possible=self.possible | doubted)


ANY_KEYWORDS = Arguments(more_keywords=True)


class ArgumentReader:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def of(self, call: ast.Call, scope: Scope) -> Arguments:
        return sum((self._positional(arg, scope) for arg in call.args), self._keywords(call, scope, 0))

    def _positional(self, argument: ast.expr, scope: Scope) -> Arguments:
        if not isinstance(argument, ast.Starred):
            return Arguments(1)
        unpacked: object = argument.value
        if isinstance(unpacked, ast.Name) and len(bound := scope.reaching(unpacked.id, start(unpacked))) == 1:
            unpacked = bound[0].value
        if isinstance(unpacked, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in unpacked.elts):
            return Arguments(len(unpacked.elts))
        return Arguments(more_positional=True)

    def _keywords(self, call: ast.Call, scope: Scope, steps: int) -> Arguments:
        named = Arguments(keywords={word.arg: (word, scope.tree) for word in call.keywords if word.arg})
        return sum((self._keys(word.value, scope, steps) for word in call.keywords if not word.arg), named)

    def _keys(self, node: object, scope: Scope, steps: int) -> Arguments:
        if (steps := steps + 1) > MAX_STEPS:
            return ANY_KEYWORDS
        match node:
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return sum((_key(k, scope.tree) if k else self._keys(v, scope, steps) for k, v in pairs), Arguments())
            case ast.BinOp(left, ast.BitOr(), right):
                return self._keys(left, scope, steps) + self._keys(right, scope, steps)
            case ast.IfExp(_, first, second):
                return self._keys(first, scope, steps) | self._keys(second, scope, steps)
            case ast.Call(ast.Attribute(original, "copy"), []):
                return self._keys(original, scope, steps)
            case ast.Call():
                return self._returned(node, scope, steps)
            case ast.Name(name) if assignments := scope.reaching(name, start(node)):
                return self._variable(node, assignments, scope, steps)
            case ast.Attribute(holder, name):
                match self._inference.values(holder, scope):
                    case [Instance() as instance] if stores := self._inference.stores(instance, name):
                        return self._variable(node, stores, scope, steps)
        return ANY_KEYWORDS

    def _returned(self, call: ast.Call, scope: Scope, steps: int) -> Arguments:
        match self._inference.values(call.func, scope):
            case [Standard("dict")]:
                return sum((self._keys(arg, scope, steps) for arg in call.args), self._keywords(call, scope, steps))
            case [(Definition(is_class=False) as function) | Method(function)]:
                body = self._inference.body(function)
                if body and body.results and function.decorators <= {"staticmethod", "classmethod"}:
                    return reduce(Arguments.__or__, (self._keys(result, body, steps) for result in body.results))
        return ANY_KEYWORDS

    def _variable(
        self, use: ast.Name | ast.Attribute, assignments: Sequence[Assignment], scope: Scope, steps: int
    ) -> Arguments:
        """Its keys as assigned, and then as each mention of it that may come first leaves them."""
        keys = reduce(Arguments.__or__, (self._keys(one.value, one.scope, steps) for one in assignments))
        mentions = _mentions(use, assignments, scope)
        unpackings = sum(isinstance(tree.parents[node], ast.keyword) for node, tree in mentions)
        doubted: set[str] | None = set()
        for node, tree in mentions:
            if node is use or _is_elsewhen(node, use, assignments, scope):
                continue
            added, removed = self._edit(node, tree, steps)
            # Where it goes to several functions, a key that one branch adds may be for one of them alone.
            is_conditional = unpackings > 1 and not _comes_first(node, tree, use)
            keys += added.doubting(added.keywords) if is_conditional else added
            doubted = None if doubted is None or removed is None else doubted | removed
        return keys.doubting(keys.keywords if doubted is None else doubted)

    def _edit(self, node: ast.AST, tree: Tree, steps: int) -> tuple[Arguments, set[str] | None]:
        """The keys that this mention adds, and those that it removes: None if they may be any."""
        parent, scope = tree.parents[node], tree.scope_of(node)
        call = tree.parents[parent]
        match parent, call:
            case ast.Subscript(_, key, ast.Store()), _:
                return _key(key, tree), set()
            case (ast.Subscript(_, key, ast.Del()), _) | (ast.Attribute(_, "pop"), ast.Call(_, [key, *_])):
                return Arguments(), {str(key.value)} if isinstance(key, ast.Constant) else None
            case ast.Attribute(_, "setdefault"), ast.Call(_, [key, *_]):
                return _key(key, tree), set()
            case ast.Attribute(_, "update"), ast.Call(_, others) as update:
                return sum(
                    (self._keys(one, scope, steps) for one in others), self._keywords(update, scope, steps)
                ), set()
            case ast.Attribute(_, method), _ if method in READING_METHODS:
                return Arguments(), set()
            case ast.Call(callee), _ if last_name(callee) in READERS:
                return Arguments(), set()
            case (
                (ast.keyword(None) | ast.Subscript() | ast.Compare() | ast.BinOp() | ast.If() | ast.FormattedValue()),
                _,
            ):
                return Arguments(), set()
            case ast.Dict(keys, values), _ if any(k is None and v is node for k, v in zip(keys, values, strict=True)):
                return Arguments(), set()
            case ((ast.Attribute() | ast.Call() | ast.keyword() | ast.Assign()), _):
                return ANY_KEYWORDS, None
        return ANY_KEYWORDS, set()


def _key(key: ast.expr, tree: Tree) -> Arguments:
    is_literal = isinstance(key, ast.Constant) and isinstance(key.value, str)
    return Arguments(keywords={ast.literal_eval(key): (key, tree)}) if is_literal else ANY_KEYWORDS


def _mentions(use: ast.Name | ast.Attribute, assignments: Sequence[Assignment], scope: Scope) -> list[Place]:
    if isinstance(use, ast.Attribute):
        trees = dict.fromkeys([scope.tree, *(one.scope.tree for one in assignments)])
        return [(node, tree) for tree in trees for node, _ in tree.attributes if node.attr == use.attr]
    holder = next(one for one in scope.outwards() if use.id in one.names)
    roots = [holder.node] if holder.node else scope.tree.module.outline.statements
    names = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))
    return [(node, scope.tree) for node in names if node.id == use.id and isinstance(node.ctx, ast.Load)]


def _is_elsewhen(node: ast.AST, use: ast.expr, assignments: Sequence[Assignment], scope: Scope) -> bool:
    """Whether a mention of a local comes before its assignment or after its use, or means another variable."""
    if not isinstance(use, ast.Name):
        return False
    there = scope.tree.scope_of(node)
    if not set(there.reaching(use.id, start(node))) & set(assignments):
        return True
    in_one_loop = any(within(start(node), loop) and within(start(use), loop) for loop in scope.loops)
    return there is scope and assignments[0].scope is scope and start(node) > start(use) and not in_one_loop


def _comes_first(node: ast.AST, tree: Tree, use: ast.AST) -> bool:
    """Whether the statement of `node` has always run by the time of `use`."""
    statement = next(one for one in tree.ancestors(node) if isinstance(one, ast.stmt))
    holder = tree.parents[statement]
    block = next((b for b in vars(holder).values() if isinstance(b, list) and statement in b), [statement])
    return use in tree.parents and within(start(use), (end(statement), end(block[-1])))
