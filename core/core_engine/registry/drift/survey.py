"""Walks a package's modules, and gives a verdict on each import, attribute, call and override."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace

from core_engine.collector import collector_paused
from core_engine.registry.drift.calls import CallJudge
from core_engine.registry.drift.excuses import Excuses
from core_engine.registry.drift.guards import Guards
from core_engine.registry.drift.inference import Inference
from core_engine.registry.drift.judgement import GUARDED, Judgement, agreed
from core_engine.registry.drift.overrides import fit_override
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.record import Record, Tested, read_record
from core_engine.registry.drift.scopes import Scope, Tree
from core_engine.registry.drift.uses import Use, UseKind
from core_engine.registry.drift.values import Absent, Instance, Method, Opaque, Value, Values, class_of
from core_engine.registry.source.files import top_of
from core_engine.registry.source.module import Imported, Module
from core_engine.registry.source.names import Definition

MAX_CODE_LENGTH = 160


class Survey:
    def __init__(self, package: Package, earlier: Record | None) -> None:
        """`earlier` counts as tested where the package's own record is silent. With None, nothing does."""
        own, self._damage = ({}, []) if earlier is None else read_record(package.sources, package.roots)
        self.package, self._record = package, {**(earlier or {}), **own}
        self._inference = Inference(package)
        self._guards = Guards(package, self._inference)
        self._excuses = Excuses(package, self._inference)
        self._calls = CallJudge(package, self._inference, self._guards, self._excuses)
        self._uses: dict[str, list[Use]] = {}
        self.tested: dict[str, Tested] = {}
        """What a record of the modules surveyed so far would hold."""

    def uses(self, modules: Iterable[str]) -> list[Use]:
        """Their uses of libraries, and those of the package itself that are faults."""
        return [*self._damage, *(use for name in modules for use in self._uses_in(name))]

    def reachable(self, entries: Iterable[str]) -> list[str]:
        """These modules, and those of the package that they import, at once or in a function."""
        found, pending = set(), list(entries)
        while pending:
            name = pending.pop()
            if name in found or not self.package.owns(name):
                continue
            if isinstance(module := self.package.sources.module(name), Module):
                found.add(name)
                pending += [name.rpartition(".")[0], *self._imported_by(self.package.tree(module))]
        return sorted(found)

    def _uses_in(self, name: str) -> list[Use]:
        if name not in self._uses:
            with collector_paused():
                self._uses[name] = sorted(self._read(name), key=lambda use: use.line)
        return self._uses[name]

    def _read(self, name: str) -> list[Use]:
        module, reason = self.package.sources.module(name), "this file cannot be parsed"
        if isinstance(module, Module):
            try:
                return [] if module.is_stub else list(self._survey(self.package.tree(module)))
            except Exception as error:  # code that is beyond this analysis may well run, and must not be kept from it
                reason = f"this file cannot be analysed ({type(error).__name__}: {error})"
        file = self.package.sources.file(name)
        unread = Judgement(name, f"{name}:", "unverified", reason)
        return [_use("import", name, file.path, 1, "", unread)] if file and file.source else []

    def _imported_by(self, tree: Tree) -> Iterator[str]:
        for statement, _ in tree.imports:
            yield from (f"{one.module}.{one.name}" for one in _requested(statement, tree) if one.name)
            yield from (one.module for one in _requested(statement, tree))
        for call in tree.calls:
            match call:
                case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(name))]):
                    yield name
                case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module")):
                    # A name that is put together at run time is most often a neighbour's.
                    module = tree.module
                    folder = module.name if module.file.is_package else module.name.rpartition(".")[0]
                    yield from self.package.modules([folder]) if folder else ()

    def _survey(self, tree: Tree) -> Iterator[Use]:
        reported: set[Absent] = set()
        for statement, scope in tree.imports:
            for imported in _requested(statement, tree):
                values = self._inference.imported(imported)
                site = f"import {imported.module}.{imported.name}"
                yield from self._named("import", values, statement, scope, site, reported)
        callees = {call.func for call in tree.calls}
        for node, scope in tree.attributes:
            values, holders = (self._inference.values(one, scope) for one in (node, node.value))
            if any(isinstance(holder, Absent | Opaque) for holder in holders):
                continue
            # An instance's data is made at run time, and a callee that is there is judged with its call.
            is_unseen = Absent in map(type, values) or (
                Opaque in map(type, values) and self._site(scope, node) in self._record
            )
            if is_unseen if node in callees else Instance not in map(type, holders):
                yield from self._named("attribute", values, node, scope, node, reported)
        for call, scope in tree.calls.items():
            if not reported.intersection(self._inference.values(call.func, scope)):
                site = self._site(scope, call.func) if self._record else ""
                kind, judgement = self._calls.judge(call, scope, self._record.get(site))
                yield from self._report(kind, judgement, call, scope, call.func)
        for scope in tree.scopes.values():
            if scope.definition and scope.definition.owner and not scope.definition.is_class:
                yield from self._report(
                    "override", self._override(scope.definition, tree), scope.definition.node, scope, ""
                )

    def _named(
        self, kind: UseKind, values: Values, node: ast.AST, scope: Scope, site: str | ast.expr, reported: set[Absent]
    ) -> Iterator[Use]:
        judgement = agreed([self._exists(value, node, scope) for value in values])
        judgement = self._since_tested(judgement, values, node, scope, site)
        if judgement and judgement.verdict == "mismatched":
            reported.update(value for value in values if isinstance(value, Absent))
        yield from self._report(kind, judgement, node, scope, site)

    def _since_tested(
        self, judgement: Judgement | None, values: Values, node: ast.AST, scope: Scope, site: str | ast.expr
    ) -> Judgement | None:
        """A name that may be made at run time has most likely gone, if it stood in the tested release's source."""
        if not self._record or judgement is None or judgement.verdict != "unverified":
            return judgement
        tested = self._record.get(self._site(scope, site))
        is_gone = all(
            isinstance(one, Absent) or (isinstance(one, Opaque) and one.reason == Opaque.reason) for one in values
        )
        if tested is None or not is_gone or replace(self._guards, plain=True).protect(node, scope.tree, _error(node)):
            return judgement
        return replace(judgement, verdict="changed", message=tested.absence(judgement.target.partition(":")[2]))

    def _exists(self, value: Value, node: ast.AST, scope: Scope) -> Judgement | None:
        match value:
            case Module(name=name):
                return Judgement(name, f"{name}:", "verified", tested=Tested(top_of(name)))
            case (Definition() as found) | Method(found):
                return Judgement(found.module.name, found.path, "verified", tested=Tested(top_of(found.module.name)))
            case Opaque(module, name, reason, exists):
                message = "" if exists else f"{name or module} {reason}"
                return Judgement(module, f"{module}:{name}", "verified" if exists else "unverified", message)
            case Absent():
                return self._absent(value, node, scope)
        return None

    def _absent(self, absent: Absent, node: ast.AST, scope: Scope) -> Judgement | None:
        judgement = self._calls.about_absent(absent)
        if judgement is None:
            return None
        receiver = node.value if isinstance(node, ast.Attribute) else None
        if receiver and not isinstance(absent.holder, Module) and self._excuses.is_narrowed(receiver, scope):
            return judgement
        if not absent.is_certain and not getattr(absent.holder, "is_lazy", False):
            return judgement
        if self._guards.protect(node, scope.tree, _error(node)):
            return replace(judgement, message=f"{judgement.message}, {GUARDED}")
        if self._excuses.for_absence(absent):
            return judgement
        holder = absent.holder.name if isinstance(absent.holder, Module) else class_of(absent.holder).name
        return replace(judgement, verdict="mismatched", message=f"{holder} has no {absent.name!r}")

    def _override(self, method: Definition, tree: Tree) -> Judgement | None:
        assert method.owner is not None
        name = method.node.name
        if name.startswith("__") or not method.decorators <= {"override", "classmethod", "staticmethod"}:
            return None
        base = self.package.sources.member(self._inference.lineage(method.owner)[1:], name)
        if not isinstance(base, Definition) or base.is_class or not self.package.is_library(base.module.name):
            tested = self._record.get(self._site(tree.scopes[method.node], ""))
            if tested is None or isinstance(base, Definition):
                return None
            message = f"{method.name}() overrode a method of {tested.release}, which is no longer there to call it"
            return Judgement(tested.library, method.path, "changed", message)
        found = fit_override(self.package, method, base, tree)
        if found.faults and self._guards.protect(method.node, tree, "TypeError"):
            found = replace(found, faults=[], doubts=[f"{found.faults[0]}, {GUARDED}"])
        return replace(Judgement.of(base, found), tested=Tested(top_of(base.module.name)))

    def _report(
        self, kind: UseKind, judgement: Judgement | None, node: ast.AST, scope: Scope, site: str | ast.expr
    ) -> Iterator[Use]:
        is_library = judgement is not None and self.package.is_library(judgement.module)
        if judgement is None or not (is_library or judgement.verdict == "mismatched"):
            return
        if is_library and judgement.tested and judgement.verdict != "mismatched":
            key = self._site(scope, site)
            self.tested[key] = judgement.tested.joining(self.tested.get(key, judgement.tested))
        code = "" if judgement.verdict == "verified" else ast.unparse(node).partition("\n")[0]
        code = code if len(code) <= MAX_CODE_LENGTH else f"{code[: MAX_CODE_LENGTH - 1]}…"
        module = scope.tree.module
        yield _use(kind, module.name, module.file.path, getattr(node, "lineno", 1), code, judgement)

    def _site(self, scope: Scope, spelling: str | ast.expr) -> str:
        text = spelling if isinstance(spelling, str) else _dotted(spelling)
        return f"{scope.tree.module.name}:{scope.name} {text}".rstrip()


def _use(kind: UseKind, module: str, file: str, line: int, code: str, judgement: Judgement) -> Use:
    return Use(
        kind=kind,
        module=module,
        file=file,
        line=line,
        code=code,
        library=top_of(judgement.module),
        target=judgement.target,
        verdict=judgement.verdict,
        message=judgement.message,
        takes=judgement.takes,
    )


def _requested(statement: ast.Import | ast.ImportFrom, tree: Tree) -> list[Imported]:
    """What must exist for the statement to succeed."""
    if isinstance(statement, ast.Import):
        return [Imported(alias.name) for alias in statement.names]
    return [Imported(one.module) if one.name == "*" else one for _, one in tree.module.imports(statement)]


def _error(node: ast.AST) -> str:
    return "ImportError" if isinstance(node, ast.stmt) else "AttributeError"


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(holder, name):
            return f"{_dotted(holder)}.{name}"
        case ast.Call(callee):
            return f"{_dotted(callee)}()"
    return "_"
