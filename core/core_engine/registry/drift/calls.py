"""The verdict on one call."""

import ast
from dataclasses import replace
from pathlib import PurePath

from core_engine.contracts.libraries import LibraryCall
from core_engine.registry.drift.arguments import ArgumentReader, Arguments, Place
from core_engine.registry.drift.excuses import Excuses
from core_engine.registry.drift.fit import Fit, fit
from core_engine.registry.drift.guards import Guards
from core_engine.registry.drift.inference import Inference
from core_engine.registry.drift.judgement import GUARDED, Judgement, agreed
from core_engine.registry.drift.overrides import unimplemented
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.record import Tested
from core_engine.registry.drift.scopes import Scope, start
from core_engine.registry.drift.uses import UseKind
from core_engine.registry.drift.values import (
    Absent,
    AnyClass,
    Instance,
    Method,
    Opaque,
    Partial,
    Standard,
    Super,
    Unknown,
    Value,
    class_of,
    is_exact,
)
from core_engine.registry.source.files import top_of
from core_engine.registry.source.module import Gap, Module
from core_engine.registry.source.names import Definition

_THE_REST = Arguments(more_positional=True, more_keywords=True)


class CallJudge:
    def __init__(self, package: Package, inference: Inference, guards: Guards, excuses: Excuses) -> None:
        self._package, self._inference, self._guards, self._excuses = package, inference, guards, excuses
        self._arguments = ArgumentReader(inference)

    def judge(self, call: ast.Call, scope: Scope, tested: Tested | None) -> tuple[UseKind, Judgement | None]:
        callees = self._inference.values(call.func, scope)
        if all(isinstance(callee, Standard) or callee is Unknown.VALUE for callee in callees):
            match self._inference.values(call, scope) if callees == (Standard("functools.partial"),) else ():
                case [Partial() as partial]:  # it may be called anywhere, so what it has so far must fit
                    judgement = self._callee(partial, _THE_REST, call, scope, None)
                    return "call", judgement if judgement and judgement.verdict == "mismatched" else None
            return "call", None
        match callees[0], self._inference.values(call, scope) if isinstance(callees[0], Definition) else ():
            case Definition(name="LibraryCall"), [LibraryCall() as declared]:
                keywords: dict[str, Place] = dict.fromkeys(declared.keywords, (call, scope.tree))
                return "declaration", self._declared(
                    declared, Arguments(declared.positional, keywords), call, scope, None
                )
        arguments = self._arguments.of(call, scope)
        return "call", agreed([self._callee(callee, arguments, call, scope, tested) for callee in callees])

    def about_absent(self, absent: Absent) -> Judgement | None:
        """Unverified. None for an attribute of a class that owes nothing to a library."""
        if isinstance(holder := absent.holder, Module):
            return Judgement(holder.name, f"{holder.name}:{absent.name}", "unverified", _unseen(holder.name, absent))
        for cls in self._inference.lineage(holder):
            if isinstance(cls, Definition) and self._package.is_library(cls.module.name):
                return Judgement(cls.module.name, f"{cls.path}.{absent.name}", "unverified", _unseen(cls.name, absent))
        return None

    def _callee(
        self, callee: Value, arguments: Arguments, call: ast.Call, scope: Scope, tested: Tested | None
    ) -> Judgement | None:
        match callee:
            case Definition() | Method():
                return self._function(callee, arguments, call, scope, tested)
            case AnyClass(cls):
                judgement = self._function(cls, _THE_REST, call, scope, None)
                return Judgement(judgement.module, judgement.target, "unverified", f"{cls.name}() may be any subclass")
            case Instance():
                methods = [
                    one for one in self._inference.attribute(callee, "__call__") if not isinstance(one, Instance)
                ]
                return agreed([self._callee(method, arguments, call, scope, tested) for method in methods])
            case Partial(made, there):
                first = self._arguments.of(ast.Call(made.func, made.args[1:], made.keywords), there)
                inner = [one for one in self._inference.values(made.args[0], there) if not isinstance(one, Partial)]
                return agreed([self._callee(one, first + arguments, call, scope, tested) for one in inner])
            case LibraryCall():
                return self._held_to(callee, arguments, scope) or self._declared(callee, arguments, call, scope, tested)
            case Opaque(module, name, reason):
                return Judgement(module, f"{module}:{name}", "unverified", f"{name or module}() {reason}")
            case Absent():
                return self.about_absent(callee)
        return None

    def _held_to(self, declared: LibraryCall, arguments: Arguments, scope: Scope) -> Judgement | None:
        """The call raises whatever the library takes, so the fault is the package's own."""
        faults = [f"is given {word!r}" for word in arguments.keywords if word not in declared.keywords]
        count = arguments.positional
        if count > declared.positional or (count < declared.positional and not arguments.more_positional):
            faults.append(f"is given {count} positional arguments")
        message = f"{declared.target} {' and '.join(faults)}, which its LibraryCall does not declare"
        return Judgement(scope.tree.module.name, declared.target, "mismatched", message) if faults else None

    def _declared(
        self, declared: LibraryCall, arguments: Arguments, call: ast.Call, scope: Scope, tested: Tested | None
    ) -> Judgement:
        module, _, name = declared.target.partition(":")
        if arguments.more_keywords or arguments.more_positional:  # at most what it declares
            arguments = Arguments(declared.positional, arguments.keywords, frozenset(declared.keywords))
        found = self._package.sources.find(declared.target)
        if isinstance(found, Definition):
            return replace(self._function(found, arguments, call, scope, tested), target=declared.target)
        if self._package.sources.file(top_of(module)) is None:
            return Judgement(module, declared.target, "unverified", f"{name}() is not installed")
        if found is Gap.MISSING:
            return Judgement(module, declared.target, "mismatched", f"{name}() does not exist")
        if tested:
            return Judgement(module, declared.target, "changed", tested.absence(name))
        return Judgement(module, declared.target, "unverified", f"{name}() cannot be read from source")

    def _function(
        self, callee: Definition | Method, arguments: Arguments, call: ast.Call, scope: Scope, tested: Tested | None
    ) -> Judgement:
        function = callee.function if isinstance(callee, Method) else callee
        tested = tested if tested and tested.function == function.name else None
        found = self._fit(callee, arguments)
        parameters = found.parameters
        home = parameters.home if parameters and self._package.is_library(parameters.home) else function.module.name
        if tested and parameters and (shifts := tested.shifts(parameters, arguments.positional)):
            found = found.adding(shifts)
        if function.is_class and self._package.owns(function.module.name):
            for method in unimplemented(self._package, function)[:1]:
                home = method.module.name
                found = Fit(None, [*found.faults, f"lacks the abstract method {method.name}()"])
        guards = replace(self._guards, library=top_of(function.module.name))
        if found.faults and (excuse := self._excuse(callee, arguments, call, scope, guards)):
            is_meant = self._guard(callee, arguments, call, scope, replace(guards, plain=True))
            tested, suspicions = (None, []) if is_meant else (tested, found.faults)
            found = Fit(parameters, doubts=[f"{found.faults[0]}, but it {excuse}"], suspicions=suspicions)
        found = replace(found, faults=[_written_elsewhere(fault, arguments, call) for fault in found.faults])
        now = Tested.of(top_of(home), function.name, found, arguments)
        judgement = replace(Judgement.of(function, found), tested=now)
        if self._package.owns(judgement.module):  # a subclass, or a wrapper that passes its keywords on
            judgement = replace(judgement, module=home)
        if tested and not found.faults and (changes := tested.changes(now, found, arguments)):
            return replace(judgement, verdict="changed", message=f"{function.name}() {'; '.join(changes)}")
        return judgement

    def _fit(self, callee: Definition | Method, arguments: Arguments) -> Fit:
        sources = self._package.sources
        if isinstance(callee, Definition):
            return fit(sources, callee, arguments, bound=False, receiver=None)
        holder = callee.receiver
        receiver = class_of(holder) if is_exact(holder) and not isinstance(holder, Super) else Gap.UNREADABLE
        return fit(sources, callee.function, arguments, bound=isinstance(holder, Instance | Super), receiver=receiver)

    def _guard(
        self, callee: Definition | Method, arguments: Arguments, call: ast.Call, scope: Scope, guards: Guards
    ) -> str | None:
        if guards.protect(call, scope.tree, "TypeError"):
            return f"is {GUARDED}"
        if _is_chosen_behind_a_guard(call.func, scope, guards):
            return f"is chosen {GUARDED}"
        places = arguments.keywords.items()
        guarded = [word for word, (node, tree) in places if guards.protect(node, tree, "TypeError")]
        if guarded and self._fit(callee, arguments).faults:
            return None if self._fit(callee, arguments.doubting(guarded)).faults else f"is added {GUARDED}"
        return None

    def _excuse(
        self, callee: Definition | Method, arguments: Arguments, call: ast.Call, scope: Scope, guards: Guards
    ) -> str | None:
        if guard := self._guard(callee, arguments, call, scope, guards):
            return guard
        is_open = isinstance(callee, Method) and not is_exact(callee.receiver)
        if is_open and isinstance(call.func, ast.Attribute) and self._excuses.is_narrowed(call.func.value, scope):
            return "may be of another type"

        def fits(other: Definition) -> bool:
            return isinstance(callee, Method) and not self._fit(Method(other, callee.receiver), arguments).faults

        return self._excuses.for_call(callee, fits)


def _is_chosen_behind_a_guard(callee: ast.expr, scope: Scope, guards: Guards) -> bool:
    """As in `f = lib.f if hasattr(lib, "g") else None`, whose callers test `f`."""
    assignments = scope.reaching(callee.id, start(callee)) if isinstance(callee, ast.Name) else []
    values = [(one.value, one.scope.tree) for one in assignments if isinstance(one.value, ast.expr)]
    chosen = [(value, tree) for value, tree in values if not isinstance(value, ast.Constant)]
    return any(guards.protect(value, tree, "TypeError") for value, tree in chosen)


def _written_elsewhere(fault: str, arguments: Arguments, call: ast.Call) -> str:
    """A key of a dictionary may be far from the call that unpacks it."""
    for word, (node, tree) in arguments.keywords.items():
        if f"no keyword {word!r}" in fault and node not in (call, *call.keywords):
            return f"{fault}, which line {start(node)[0]} of {PurePath(tree.module.file.path).name} gives it"
    return fault


def _unseen(holder: str, absent: Absent) -> str:
    return f"{absent.name} is not in the source of {holder}"
