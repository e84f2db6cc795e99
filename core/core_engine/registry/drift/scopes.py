"""An index of one module: its scopes, where each name is bound, and the nodes that may reach a library."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from core_engine.registry.source.module import Imported, Module, is_type_checking
from core_engine.registry.source.names import Definition
from core_engine.registry.source.outline import Function

Position = tuple[int, int]
Span = tuple[Position, Position]

_START: Position = (0, 0)
END: Position = (2**31, 0)


@dataclass(frozen=True)
class Receiver:
    """A method's first parameter."""

    method: Definition


@dataclass(frozen=True, eq=False)
class Assignment:
    node: ast.AST
    scope: Scope
    value: ast.expr | ast.withitem | Imported | Definition | Receiver | None
    annotation: ast.expr | None
    position: Position
    block: Span
    """The statements among which it stands. It has run before any later one of them."""


@dataclass(eq=False)
class Scope:
    tree: Tree
    node: ast.AST | None
    parent: Scope | None = None
    definition: Definition | None = None
    names: dict[str, list[Assignment]] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)
    """Those that are `global` or `nonlocal` here."""
    loops: list[Span] = field(default_factory=list)
    results: list[ast.expr] = field(default_factory=list)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def name(self) -> str:
        return ".".join(reversed([scope.definition.node.name for scope in self.outwards() if scope.definition]))

    def reaching(self, name: str, at: Position) -> list[Assignment]:
        """The assignments whose value `name` may have there."""
        is_now = True
        for scope in self.outwards():
            is_visible = scope is self or not isinstance(scope.node, ast.ClassDef)
            if is_visible and (assignments := scope.names.get(name)):
                if not is_now and scope.parent:
                    return assignments
                if found := scope._latest(assignments, at if is_now else END):
                    return found
            is_now = is_now and not isinstance(scope.node, Function | ast.Lambda)
        return []

    def _latest(self, assignments: list[Assignment], at: Position) -> list[Assignment]:
        certain = [one.position for one in assignments if one.position <= at and within(at, one.block)]
        since = max(certain, default=_START)
        loops = [loop for loop in self.loops if within(at, loop) and not within(since, loop)]
        return [
            one
            for one in assignments
            if since <= one.position <= at or one.scope is not self or any(within(one.position, loop) for loop in loops)
        ]


class Tree:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.top = Scope(self, None)
        self.scopes: dict[ast.AST, Scope] = {}
        """The scope that each function and class opens."""
        self.imports: list[tuple[ast.Import | ast.ImportFrom, Scope]] = []
        self.attributes: list[tuple[ast.Attribute, Scope]] = []
        self.calls: dict[ast.Call, Scope] = {}
        self.stores: dict[str, list[Assignment]] = defaultdict(list)
        """Assignments to attributes, by the attribute's name."""
        self._runs = True
        self._runs_annotations = "from __future__ import annotations" not in module.text
        self._all(module.outline.statements, self.top, (_START, END))

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        root = ast.Module(self.module.outline.statements, [])
        return {child: node for node in ast.walk(root) for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self.parents.get(node):
            yield (node := parent)

    def scope_of(self, node: ast.AST) -> Scope:
        return next((self.scopes[one] for one in self.ancestors(node) if one in self.scopes), self.top)

    def _all(self, nodes: Iterable[ast.AST | None], scope: Scope, block: Span) -> None:
        for node in nodes:
            if node is not None and type(node) is not ast.Constant:
                self._visit(node, scope, block)

    def _block(self, statements: list[ast.stmt], scope: Scope) -> None:
        if statements:
            self._all(statements, scope, (start(statements[0]), end(statements[-1])))

    def _visit(self, node: ast.AST, scope: Scope, block: Span) -> None:
        match node:
            case ast.Name(name, context):
                if type(context) is ast.Store:
                    self._bind(name, node, scope, None, block)
            case ast.Attribute(holder, _, context):
                if type(context) is ast.Store:
                    self._assign(node, node, scope, None, block)
                    return
                if type(context) is ast.Load and self._runs:
                    self.attributes.append((node, scope))
                self._visit(holder, scope, block)
            case ast.Call(callee, arguments, keywords):
                if self._runs:
                    self.calls[node] = scope
                self._all([callee, *arguments, *(word.value for word in keywords)], scope, block)
            case ast.stmt():
                self._statement(node, scope, block)
            case ast.Lambda():
                self._function(node, scope, block)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                inner = self.scopes[node] = Scope(self, node, scope, loops=[(start(node), end(node))])
                self._all(ast.iter_child_nodes(node), inner, (_START, _START))
            case ast.NamedExpr(target, value):
                self._visit(value, scope, block)
                self._assign(target, node, scope, value, (_START, _START))
            case ast.ExceptHandler(kind, name, body):
                self._all([kind], scope, block)
                if name:
                    self._bind(name, node, scope, None, (start(node), end(node)), at=start(node))
                self._block(body, scope)
            case ast.match_case(pattern, guard, body):
                self._all([pattern, guard], scope, (start(pattern), end(body[-1])))
                self._block(body, scope)
            case _:
                if isinstance(node, ast.pattern) and (name := getattr(node, "name", getattr(node, "rest", None))):
                    self._bind(name, node, scope, None, block)
                self._all(ast.iter_child_nodes(node), scope, block)

    def _statement(self, node: ast.stmt, scope: Scope, block: Span) -> None:
        match node:
            case ast.Assign(targets, value):
                self._visit(value, scope, block)
                for target in targets:
                    self._assign(target, node, scope, value, block)
            case ast.AnnAssign(target, annotation, value):
                self._all([value], scope, block)
                self._assign(target, node, scope, value, block, annotation)
            case ast.AugAssign(target, operator, value):
                self._visit(value, scope, block)
                self._assign(target, node, scope, ast.copy_location(ast.BinOp(target, operator, value), node), block)
            case ast.Return(ast.expr() as value):
                scope.results.append(value)
                self._visit(value, scope, block)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._function(node, scope, block)
            case ast.ClassDef(name, bases, keywords, body, decorators):
                self._all([*decorators, *bases, *keywords], scope, block)
                inner = self._open(node, scope)
                self._block(body, inner)
                self._bind(name, node, scope, inner.definition, block)
            case ast.Import() | ast.ImportFrom():
                if self._runs:
                    self.imports.append((node, scope))
                for name, imported in self.module.imports(node):
                    self._bind(name, node, scope, imported, block)
            case ast.If(test, body, otherwise):
                self._visit(test, scope, block)
                runs, self._runs = self._runs, self._runs and not _never_runs(test)
                self._block(body, scope)
                self._runs = runs
                self._block(otherwise, scope)
            case ast.For() | ast.AsyncFor() | ast.While():
                scope.loops.append(loop := (start(node), end(node)))
                self._all([node.test] if isinstance(node, ast.While) else [node.iter, node.target], scope, loop)
                self._block(node.body, scope)
                self._block(node.orelse, scope)
            case ast.Try() | ast.TryStar():
                self._all(node.handlers, scope, block)
                for statements in (node.body, node.orelse, node.finalbody):
                    self._block(statements, scope)
            case ast.With(items, body):
                for item in items:
                    self._visit(item.context_expr, scope, block)
                    if item.optional_vars:
                        self._assign(item.optional_vars, item.optional_vars, scope, item, block)
                self._all(body, scope, block)
            case ast.Global(names) | ast.Nonlocal(names):
                scope.shared.update(names)
            case _:
                self._all(ast.iter_child_nodes(node), scope, block)

    def _open(self, node: Function | ast.ClassDef | ast.Lambda, scope: Scope) -> Scope:
        owner = scope.definition if isinstance(scope.node, ast.ClassDef) else None
        definition = None if isinstance(node, ast.Lambda) else Definition(self.module, node, owner)
        self.scopes[node] = Scope(self, node, scope, definition)
        return self.scopes[node]

    def _function(self, node: Function | ast.Lambda, scope: Scope, block: Span) -> None:
        args, inner, everywhere = node.args, self._open(node, scope), (_START, END)
        named = args.posonlyargs + args.args + args.kwonlyargs
        self._all([*args.defaults, *args.kw_defaults], scope, block)
        method = inner.definition
        takes_receiver = (
            method and method.owner and "staticmethod" not in method.decorators and named != args.kwonlyargs
        )
        for arg in named:
            value = Receiver(method) if method and takes_receiver and arg is named[0] else None
            self._bind(arg.arg, arg, inner, value, everywhere, arg.annotation, at=_START)
        for arg in filter(None, (args.vararg, args.kwarg)):
            self._bind(arg.arg, arg, inner, None, everywhere, at=_START)
        if isinstance(node, ast.Lambda):
            inner.results.append(node.body)
            self._visit(node.body, inner, everywhere)
            return
        annotations = [*(arg.annotation for arg in named), node.returns] if self._runs_annotations else []
        self._all([*node.decorator_list, *annotations], scope, block)
        self._bind(node.name, node, scope, method, block)
        self._all(node.body, inner, everywhere)

    def _assign(
        self,
        target: ast.expr,
        node: ast.AST,
        scope: Scope,
        value: ast.expr | ast.withitem | None,
        block: Span,
        annotation: ast.expr | None = None,
    ) -> None:
        match target, value:
            case ast.Name(name), _:
                self._bind(name, node, scope, value, block, annotation)
            case ast.Attribute(holder, name), _:
                self.stores[name].append(Assignment(target, scope, value, annotation, end(node), block))
                self._visit(holder, scope, block)
            case ((ast.Tuple(targets) | ast.List(targets)), _):
                values: list[ast.expr] = value.elts if isinstance(value, ast.Tuple) else []
                paired = len(values) == len(targets) and not any(isinstance(v, ast.Starred) for v in values + targets)
                for index, part in enumerate(targets):
                    self._assign(part, node, scope, values[index] if paired else None, block)
            case _:
                self._visit(target, scope, block)

    def _bind(
        self,
        name: str,
        node: ast.AST,
        scope: Scope,
        value: ast.expr | ast.withitem | Imported | Definition | Receiver | None,
        block: Span,
        annotation: ast.expr | None = None,
        at: Position | None = None,
    ) -> None:
        holder = scope
        if name in scope.shared:
            holder = next((one for one in scope.outwards() if name in one.names and one is not scope), self.top)
            block = (_START, _START)
        holder.names.setdefault(name, []).append(Assignment(node, scope, value, annotation, at or end(node), block))


def start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def within(position: Position, span: Span) -> bool:
    return span[0] <= position <= span[1]


def _never_runs(test: ast.expr) -> bool:
    """In a module that is imported."""
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]) | ast.Constant(False):
            return True
    return is_type_checking(test)
