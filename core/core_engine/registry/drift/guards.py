"""Whether code runs only behind a version test, `hasattr` or `try`, and so may use what another release has."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from core_engine.registry.drift.inference import Inference
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.scopes import Scope, Tree, start
from core_engine.registry.drift.values import UNKNOWN, Instance, Method, Opaque
from core_engine.registry.source.module import Imported, Module, last_name
from core_engine.registry.source.names import Definition
from core_engine.registry.source.outline import Function

MAX_STEPS = 4

_PROBE = re.compile(
    r"version|(^|_)ver($|_)|^(hasattr|dir|signature|getfullargspec|find_spec|co_varnames|platform)$|^_?is_\w+_available$"
    r"|(^|_)(ge|gt|le|lt|geq)($|_)|at_least|or_newer|greater|newer_than|older_than|^_?(py|is_\w+_v?)\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Guards:
    package: Package
    inference: Inference
    library: str = ""
    """The one that is called. A test that it is installed at all says nothing of what it takes."""
    plain: bool = False
    """Whether only what plainly provides for another release counts, and not all that might."""

    def protect(self, node: ast.AST, tree: Tree, error: str, steps: int = 0) -> bool:
        """`error` is what the node would raise. The guard may stand around every use of its function or module."""
        if steps > MAX_STEPS:
            return False
        child, is_deferred = node, False
        for parent in tree.ancestors(node):
            if any(self._probes(test, tree, 0) for test in _tests_before(child, parent)):
                return True
            if not is_deferred and _catches(parent, child, error) and not (self.plain and _only_reports(parent, steps)):
                return True
            if isinstance(parent, Function | ast.ClassDef):
                if any(_PROBE.search(last_name(decorator)) for decorator in parent.decorator_list):
                    return True
                if self._all_protected(self._references(parent), error, steps):
                    return True
            # A function's body runs after the `try` around its definition has ended.
            is_deferred = is_deferred or (isinstance(parent, Function) and not _is_import_fallback(parent, tree))
            child = parent
        return self._all_protected(self._importers(tree.module), "ImportError" if is_deferred else error, steps)

    def _all_protected(self, places: Iterable[tuple[ast.AST, Tree]], error: str, steps: int) -> bool:
        found = False
        for node, tree in places:
            if not self.protect(node, tree, error, steps + 1):
                return False
            found = True
        return found

    def _references(self, definition: Function | ast.ClassDef) -> Iterator[tuple[ast.AST, Tree]]:
        if not definition.name.startswith("__"):
            for tree in self.package.trees_with(definition.name):
                for node in tree.parents:
                    is_named = isinstance(node, ast.Name | ast.Attribute) and last_name(node) == definition.name
                    if is_named and definition not in tree.ancestors(node):
                        yield node, tree

    def _importers(self, module: Module) -> Iterator[tuple[ast.AST, Tree]]:
        for tree in self.package.trees_with(module.name.rpartition(".")[2]):
            for statement, _ in tree.imports if tree.module is not module else ():
                named = [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
                for _, imported in tree.module.imports(statement):
                    named += [imported.module, f"{imported.module}.{imported.name}"]
                if module.name in named:
                    yield statement, tree

    def _probes(self, test: ast.AST, tree: Tree, steps: int) -> bool:
        """Whether its value depends on what is installed."""
        for node in ast.walk(test):
            match node:
                case ast.Call(ast.Name("getattr"), [subject, _, _]) | ast.Call(ast.Name("hasattr"), [subject, _]):
                    if not self.plain or self.inference.values(subject, tree.scope_of(node)) != UNKNOWN:
                        return True
                case ast.Name(word) | ast.Attribute(attr=word) if word.lstrip("_") == f"is_{self.library}_available":
                    pass
                case ast.Name(word) | ast.Attribute(attr=word) if self._is_a_probe(word, tree.parents.get(node), node):
                    return True
                case ast.Name() | ast.Attribute() if (
                    steps < MAX_STEPS and node in tree.parents and not self._is_used(node, tree)
                ):
                    if any(self._is_probed(*source, steps + 1) for source in self._origins(node, tree.scope_of(node))):
                        return True
        return False

    def _is_a_probe(self, word: str, parent: ast.AST | None, node: ast.AST) -> bool:
        """`hasattr` is judged by what it asks about, and a mere `version` may be that of a file."""
        is_called = isinstance(parent, ast.Call) and parent.func is node
        is_vague = parent is not None and word == ("hasattr" if is_called else "version")
        return _PROBE.search(word) is not None and not (self.plain and is_vague)

    def _is_used(self, node: ast.expr, tree: Tree) -> bool:
        """To use a module or a class that is imported under a `try` is not to test whether it is there."""
        parent, values = tree.parents[node], self.inference.values(node, tree.scope_of(node))
        is_asked = last_name(parent) in ("bool", "callable", "isinstance")
        are_things = all(isinstance(v, Module | Opaque) or (isinstance(v, Definition) and v.is_class) for v in values)
        return are_things and isinstance(parent, ast.Attribute | ast.Call) and not is_asked

    def _is_probed(self, node: ast.AST, tree: Tree, steps: int) -> bool:
        """Whether this assignment or function finds out what is installed, or stands where something else has."""
        if isinstance(node, Function):
            tries = (one for one in ast.walk(node) if isinstance(one, ast.Try))
            if any(_catches(one, one.body[0], "ImportError") for one in tries):
                return True
            return any(self._probes(statement, tree, max(steps, MAX_STEPS - 1)) for statement in node.body)
        child = node
        for parent in tree.ancestors(node):
            if isinstance(parent, ast.Try) or _catches(parent, child, "ImportError"):
                return True
            if isinstance(parent, ast.If) and self._probes(parent.test, tree, steps):
                return True
            child = parent
        value = getattr(node, "value", None)
        return isinstance(value, ast.expr) and self._probes(value, tree, steps)

    def _origins(self, node: ast.Name | ast.Attribute, scope: Scope) -> Iterator[tuple[ast.AST, Tree]]:
        """The package's own statements that give this name its value."""
        assignments = scope.reaching(node.id, start(node)) if isinstance(node, ast.Name) else []
        names = [(one.value.module, one.value.name) for one in assignments if isinstance(one.value, Imported)]
        for holder in self.inference.values(node.value, scope) if isinstance(node, ast.Attribute) else ():
            if isinstance(holder, Instance):
                for store in self.inference.stores(holder, last_name(node)):
                    yield store.scope.tree.parents[store.node], store.scope.tree
            elif isinstance(holder, Module):
                names.append((holder.name, last_name(node)))
        for module_name, name in names:
            if self.package.owns(module_name) and isinstance(
                module := self.package.sources.module(module_name), Module
            ):
                assignments = [*assignments, *self.package.tree(module).top.names.get(name or "", ())]
        yield from (
            (one.node, one.scope.tree) for one in assignments if not isinstance(one.node, ast.arg | ast.ClassDef)
        )
        for value in self.inference.values(node, scope):
            function = value.function if isinstance(value, Method) else value
            if isinstance(function, Definition) and not function.is_class and (body := self.inference.body(function)):
                yield function.node, body.tree


def _tests_before(child: ast.AST, parent: ast.AST) -> Iterator[ast.AST]:
    """The conditions in `parent` that decide whether `child` runs."""
    match parent:
        case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Match(test) if child is not test:
            yield test
        case ast.BoolOp(_, parts) if isinstance(child, ast.expr):
            yield from parts[: parts.index(child)]
        case ast.ListComp(_, loops) | ast.GeneratorExp(_, loops) | ast.SetComp(_, loops) | ast.DictComp(_, _, loops):
            yield from (test for loop in loops for test in loop.ifs)
    for block in vars(parent).values():
        if isinstance(child, ast.stmt) and isinstance(block, list) and child in block:
            for earlier in block[: block.index(child)]:
                yield from _exits(earlier)


def _exits(statement: ast.stmt) -> Iterator[ast.AST]:
    """The conditions on which a statement lets nothing after it run."""
    match statement:
        case ast.Assert(test):
            yield test
        case ast.Expr(ast.Call(callee)) if "version" in last_name(callee).lower():
            yield callee
        case ast.If(test, body, otherwise):
            inner = [condition for line in body + otherwise for condition in _exits(line)]
            ends = (block[-1] for block in (body, otherwise) if block)
            if inner or any(isinstance(last, ast.Return | ast.Raise | ast.Continue) for last in ends):
                yield from (test, *inner)
        case ast.Try([*_, ast.Return()], handlers) if handlers:  # what follows is the fallback
            yield ast.Name("hasattr")


def _catches(parent: ast.AST, child: ast.AST, error: str) -> bool:
    """Also true for a handler's own code, which runs only where the first attempt has failed."""
    match parent:
        case ast.Try(body, handlers, otherwise) if child in body:
            kinds = [handler.type for handler in handlers]
        case ast.Try(_, handlers, otherwise) if child in handlers or child in otherwise:
            kinds = [handler.type for handler in handlers if handler.type]
            return any(_covers(kind, other) for kind in kinds for other in ("ImportError", "AttributeError", error))
        case ast.With(items):
            managers = [item.context_expr for item in items if last_name(item.context_expr) == "suppress"]
            kinds = [kind for manager in managers if isinstance(manager, ast.Call) for kind in manager.args]
        case _:
            return False
    return any(_covers(kind, error) for kind in kinds)


def _only_reports(statement: ast.AST, steps: int) -> bool:
    """A `try` that handles errors at large: it raises one of its own, or takes any that a whole function may raise."""
    handlers = statement.handlers if isinstance(statement, ast.Try) else []
    broad = (handler for handler in handlers if steps and last_name(handler.type) in ("", "Exception", "BaseException"))
    return any(broad) or (bool(handlers) and all(isinstance(handler.body[-1], ast.Raise) for handler in handlers))


def _covers(kind: ast.expr | None, error: str) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_covers(part, error) for part in kind.elts)
    name = last_name(kind).replace("ModuleNotFound", "Import")
    return name in ("", "Exception", "BaseException", error) or name.isupper()


def _is_import_fallback(function: Function, tree: Tree) -> bool:
    """Whether a `try` chooses between this definition and another."""
    return len(tree.scope_of(function).names.get(function.name, ())) > 1
