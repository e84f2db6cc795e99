"""A second look at what seems to be a fault, for whatever could make it none. Only this searches whole libraries."""

import ast
import re
from collections.abc import Callable

from core_engine.registry.drift.inference import Holder, Inference
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.scopes import Scope
from core_engine.registry.drift.values import Absent, AnyClass, Instance, Method, Super, class_of, is_exact
from core_engine.registry.source.files import is_within, top_of
from core_engine.registry.source.module import Gap, Module, last_name
from core_engine.registry.source.names import Definition

_SET_AT_RUN_TIME = "may be set at run time"
_ASSIGNED = r"\s*(:[^=\n]+)?=[^=]"


class Excuses:
    def __init__(self, package: Package, inference: Inference) -> None:
        self._package, self._inference, self._sources = package, inference, package.sources

    def for_absence(self, absent: Absent) -> str | None:
        holder, name = absent.holder, absent.name
        if not isinstance(holder, Module):
            return self._for_member(holder, name)
        if not absent.is_certain and not self._is_unlisted(holder, name):
            return "is not in the source, and may be made at run time"
        if self._package.owns(holder.name) and not self._package.is_built:
            return "is not in the source, and may be made by the build"
        last = holder.name.rpartition(".")[2]
        patched = rf"\b{last}\.{name}{_ASSIGNED}|setattr\([^,]+,\s*[\"']{name}[\"']|modules\[.*\.{name}[\"']"
        declared_global = re.search(rf"^\s+global .*\b{name}\b", holder.text, re.MULTILINE)
        filled = self._found(last, rf"setattr\(\s*(\w+\.)*{last},|\b{last}\.__dict__\.update", holder.name)
        if declared_global or filled or self._found(name, patched, holder.name) or self._is_stored(name):
            return _SET_AT_RUN_TIME
        return None

    def for_call(self, callee: Definition | Method, fits: Callable[[Definition], bool]) -> str | None:
        """`fits` says whether another method would take the call."""
        function = callee.function if isinstance(callee, Method) else callee
        name, module = function.node.name, function.module
        holder = function.owner.node.name if function.owner else module.name.rpartition(".")[2]
        patched = rf"\b{holder}\.{name}(\.__init__)?{_ASSIGNED}|\b{name}\.__init__{_ASSIGNED}"
        if self._is_stored(name) or self._found(name, patched, module.name):
            return "may be replaced at run time"
        if not isinstance(callee, Method):
            return None
        if isinstance(callee.receiver, Instance) and re.search(rf"self\.{name}{_ASSIGNED}", module.text):
            return "may be replaced at run time"
        if isinstance(callee.receiver, Super):
            return "may go to another base" if self._is_mixed_in(callee.receiver.cls) else None
        if not is_exact(callee.receiver):
            if _is_placeholder(function):
                return "is left to subclasses"
            if any(fits(method) for method in self._overrides(class_of(callee.receiver), name, module)):
                return "fits a subclass"
        return None

    def is_narrowed(self, receiver: ast.expr, scope: Scope) -> bool:
        """Whether the function asks for the receiver's type, and so may know better than its annotation."""
        function = next((one.node for one in scope.outwards() if one.definition), None)
        for node in ast.walk(function) if function else ():
            match node:
                case ast.Call(ast.Name("isinstance" | "issubclass" | "type"), [subject, *_]) | ast.Match(subject):
                    if ast.unparse(subject) == ast.unparse(receiver):
                        return True
        return False

    def _found(self, word: str, pattern: str, *libraries: str) -> bool:
        return any(self._package.search(word, pattern, libraries))

    def _is_stored(self, name: str) -> bool:
        """Whether the package assigns to such an attribute of anything but `self`."""
        return self._found(name, rf"(?<!\bself)\.{name}{_ASSIGNED}|setattr\([^,]+,\s*[\"']{name}[\"']")

    def _is_unlisted(self, module: Module, name: str) -> bool:
        """A lazy module has no name that its library never spells, unless it derives that name from another."""
        spellers = self._package.search(name, rf"\b{name}\b", [module.name])
        if not module.is_lazy or any(top_of(speller) == top_of(module.name) for speller in spellers):
            return False
        stem = re.sub(r"(?<=.)[A-Z][a-z]+$", "", name)
        return stem == name or isinstance(self._sources.attribute(module, stem), Gap)

    def _for_member(self, holder: Holder, name: str) -> str | None:
        lineage = [cls for cls in self._inference.lineage(class_of(holder)) if isinstance(cls, Definition)]
        for cls in lineage:
            assert isinstance(cls.node, ast.ClassDef)
            has_metaclass = any(w.arg == "metaclass" and last_name(w.value) != "ABCMeta" for w in cls.node.keywords)
            hooks = {"__getattr__", "__getattribute__", "__init_subclass__"} & cls.module.members(cls.node).keys()
            writes = re.search(rf"setattr\(|__dict__|\.{name}\b{_ASSIGNED}|self\.{name},", cls.module.text)
            if has_metaclass or hooks or writes or cls.module.is_stub or cls.decorators - {"dataclass", "final"}:
                return _SET_AT_RUN_TIME
        if isinstance(holder, Super) and self._is_mixed_in(holder.cls):
            return "may go to another base"
        pattern = rf"\.{name}{_ASSIGNED}|[\"']{name}[\"']"
        if isinstance(holder, AnyClass) or not is_exact(holder):
            pattern += rf"|^\s+(async )?def {name}\b|^\s+{name}\s*[:=]"
        return _SET_AT_RUN_TIME if self._found(name, pattern, *(cls.module.name for cls in lineage)) else None

    def _is_mixed_in(self, cls: Definition) -> bool:
        name = cls.node.name
        among_others = rf"^\s*class \w+\(([^():]*,\s*(\w+\.)*{name}\b|\s*(\w+\.)*{name}\s*,\s*\w)"
        return "mixin" in name.lower() or self._found(name, among_others)

    def _overrides(self, cls: Definition, name: str, home: Module) -> list[Definition]:
        """The methods of that name that instances of its subclasses have."""
        methods = []
        for module_name in self._package.search(name, rf"^\s+(async )?def {name}\b", [home.name, cls.module.name]):
            module = self._sources.module(module_name)
            nodes = (
                (node for top in module.outline.statements for node in ast.walk(top))
                if isinstance(module, Module)
                else ()
            )
            for node in nodes:
                if isinstance(node, ast.ClassDef) and isinstance(module, Module):
                    other = Definition(module, node)
                    method = self._sources.member([other], name)
                    is_heir = isinstance(method, Definition) and cls in self._sources.lineage(other)
                    is_mixin = "mixin" in node.name.lower() and is_within(module_name, home.name.partition(".")[0])
                    if isinstance(method, Definition) and (is_heir or is_mixin):
                        methods.append(method)
        return methods


def _is_placeholder(function: Definition) -> bool:
    if isinstance(function.node, ast.ClassDef):
        return False
    body = function.module.outline.whole(function.node).body
    raises = any(isinstance(line, ast.Raise) and last_name(line.exc) == "NotImplementedError" for line in body)
    return raises or "abstractmethod" in function.decorators
