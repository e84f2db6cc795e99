"""What an expression stands for, followed through aliases, locals, attributes of `self`, results and annotations."""

import ast
import builtins
from collections.abc import Iterable
from contextlib import suppress

from core_engine.contracts.libraries import LibraryCall
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.scopes import END, Assignment, Receiver, Scope, start
from core_engine.registry.drift.values import (
    UNKNOWN,
    Absent,
    AnyClass,
    Instance,
    Method,
    Opaque,
    Partial,
    Standard,
    Super,
    Value,
    Values,
    class_of,
)
from core_engine.registry.source.declarations import declaration, module_constants
from core_engine.registry.source.module import Annotated, Gap, Imported, Module, last_name
from core_engine.registry.source.names import Definition, Found, Variable
from core_engine.registry.source.outline import Function
from core_engine.registry.source.signatures import parameters_of

MAX_ALTERNATIVES = 8

Holder = Definition | Instance | AnyClass | Super


class Inference:
    def __init__(self, package: Package) -> None:
        self._package, self._sources = package, package.sources
        self._known: dict[object, Values] = {}

    def values(self, node: ast.expr, scope: Scope) -> Values:
        if node not in self._known:
            self._known[node] = UNKNOWN  # what depends on itself
            self._known[node] = _either(self._values(node, scope))
        return self._known[node]

    def module(self, name: str) -> Value:
        if self._package.is_standard(name):
            return Standard(name)
        found = self._sources.module(name)
        if isinstance(found, Module):
            return found
        if found is Gap.UNREADABLE:
            return Opaque(name, "", exists=True)
        parent, _, last = name.rpartition(".")
        holder = self.module(parent) if parent else None
        if holder is None or (isinstance(holder, Module) and not holder.file.path):
            return Opaque(name, "", "is not installed")
        if isinstance(holder, Module):
            made = holder.file.source is None or any(word in holder.text for word in ("sys.modules", "__path__"))
            return Absent(holder, last, is_certain=not made and "meta_path" not in holder.text)
        return holder if isinstance(holder, Absent) else Opaque(name, "", getattr(holder, "reason", Opaque.reason))

    def imported(self, imported: Imported) -> Values:
        module = self.module(imported.module)
        return (module,) if imported.name is None else self.attribute(module, imported.name)

    def attribute(self, holder: Value, name: str) -> Values:
        if (key := (holder, name)) not in self._known:
            self._known[key] = self._submodule(holder, name)  # as `from . import x` means within an __init__
            self._known[key] = _either(self._attribute(holder, name))
        return self._known[key]

    def lineage(self, holder: Holder) -> list[Definition | Gap]:
        return list(self._sources.lineage(class_of(holder)))[isinstance(holder, Super) :]

    def stores(self, holder: Holder, name: str) -> list[Assignment]:
        """Where the package's own methods assign to this attribute of `self`."""
        own = [cls for cls in self.lineage(holder) if isinstance(cls, Definition) and self._is_own(cls.module)]
        return [
            store
            for module in dict.fromkeys(cls.module for cls in own)
            for store in self._package.tree(module).stores.get(name, ())
            if isinstance(store.node, ast.Attribute) and isinstance(receiver := store.node.value, ast.Name)
            for bound in store.scope.reaching(receiver.id, start(receiver))
            if isinstance(bound.value, Receiver) and bound.value.method.owner in own
        ]

    def body(self, definition: Definition) -> Scope | None:
        """Of one of the package's own."""
        is_own = self._is_own(definition.module)
        return self._package.tree(definition.module).scopes.get(definition.node) if is_own else None

    def _is_own(self, module: Module) -> bool:
        return self._package.owns(module.name) and not module.is_stub

    def _values(self, node: ast.expr, scope: Scope) -> Iterable[Value]:
        match node:
            case ast.Name(name):
                return self._name(name, scope, scope.reaching(name, start(node)))
            case ast.Attribute(holder, name):
                return [value for one in self.values(holder, scope) for value in self.attribute(one, name)]
            case ast.Call(callee):
                return [value for one in self.values(callee, scope) for value in self._result(one, node, scope)]
            case ast.Constant(None):
                return ()
            case ast.IfExp(_, first, second):
                return self.values(first, scope) + self.values(second, scope)
            case ast.BoolOp(ast.Or(), parts):
                return [value for part in parts for value in self.values(part, scope)]
            case ast.NamedExpr(_, value):
                return self.values(value, scope)
            case ast.Subscript(generic):
                classes = [one for one in self.values(generic, scope) if isinstance(one, Definition) and one.is_class]
                return [cls for cls in classes if "Generic" in cls.module.text] or UNKNOWN
        return UNKNOWN

    def _name(self, name: str, scope: Scope, assignments: list[Assignment]) -> Iterable[Value]:
        module = scope.tree.module
        if assignments:
            values = [value for one in assignments for value in self._assigned(one)]
            # `try: from new import f / except ImportError: from old import f`
            return [value for value in values if not isinstance(value, Absent)] or values
        if module.starred and not isinstance(found := self._sources.attribute(module, name), Gap):
            return self._of(found, module, name)
        return (Standard(name),) if hasattr(builtins, name) else UNKNOWN

    def _assigned(self, assignment: Assignment) -> Values:
        scope = assignment.scope
        match assignment.value:
            case Imported() as imported:
                return self.imported(imported)
            case Definition() as definition:
                return (definition,)
            case Receiver(Definition(owner=Definition() as cls) as method):
                if "classmethod" in method.decorators or method.node.name in ("__new__", "__init_subclass__"):
                    return (AnyClass(cls),)
                return (Instance(cls, exact=False),)
            case ast.withitem(manager):
                enter = (method for one in self.values(manager, scope) for method in self.attribute(one, "__enter__"))
                return _either(value for method in enter for value in self._result(method, None, scope))
        values = self.values(assignment.value, scope) if isinstance(assignment.value, ast.expr) else UNKNOWN
        if assignment.annotation and (not values or UNKNOWN[0] in values):
            return self._typed(assignment.annotation, scope.tree.module, scope)
        return values

    def _submodule(self, holder: Value, name: str) -> Values:
        is_package = isinstance(holder, Module) and holder.file.is_package and self._package.owns(holder.name)
        found = self._sources.module(f"{holder.name}.{name}") if isinstance(holder, Module) and is_package else None
        return (found,) if isinstance(found, Module) else UNKNOWN

    def _attribute(self, holder: Value, name: str) -> Iterable[Value]:
        match holder:
            case Standard(prefix):
                return (Standard(f"{prefix}.{name}"),)
            case _ if name.startswith("__") and name not in ("__init__", "__call__", "__enter__", "__version__"):
                return UNKNOWN
            case Opaque(module, prefix, reason):
                return (Opaque(module, f"{prefix}.{name}".lstrip("."), reason),)
            case Absent():
                return (holder,)
            case Module():
                return self._of_module(holder, name)
            case Instance() | AnyClass() | Super() | Definition(is_class=True):
                return self._member(holder, name)
        return UNKNOWN

    def _of_module(self, module: Module, name: str) -> Iterable[Value]:
        if self._is_own(module) and not module.starred:
            top = self._package.tree(module).top
            if assignments := top.reaching(name, END):
                # What another module fails to import is reported there.
                return [UNKNOWN[0] if isinstance(v, Absent) else v for v in self._name(name, top, assignments)]
        found = self._sources.attribute(module, name)
        if not module.file.path and found is Gap.MISSING:
            return (Opaque(f"{module.name}.{name}", "", "is not installed"),)
        if found is Gap.MISSING or (found is Gap.UNREADABLE and name not in module.names and not module.is_stub):
            return (Absent(module, name, is_certain=found is Gap.MISSING),)
        return self._of(found, module, name)

    def _of(self, found: Found, module: Module, name: str) -> Values:
        if isinstance(found, Module | Definition):
            home = found.name if isinstance(found, Module) else found.module.name
            if not self._package.is_standard(home):
                return (found,)
            return (Standard(home if isinstance(found, Module) else f"{home}.{found.name}"),)
        if isinstance(found, Variable) and isinstance(found.binding, Annotated):
            typed = self._typed(found.binding.annotation, found.module, None)
            if typed and UNKNOWN[0] not in typed:
                return typed
        exists = isinstance(found, Variable) or (name in module.names and "." not in name)
        return (Opaque(module.name, name, exists=exists),) if self._package.is_library(module.name) else UNKNOWN

    def _member(self, holder: Holder, name: str) -> Iterable[Value]:
        lineage = self.lineage(holder)
        stores = self.stores(holder, name) if isinstance(holder, Instance) else []
        stored = [value for store in stores for value in self._assigned(store)]
        found = self._sources.member(lineage, name)
        if isinstance(found, Definition) and self._package.is_standard(found.module.name):
            return UNKNOWN
        match found:
            case Definition(is_class=False) if any("property" in word.lower() for word in found.decorators):
                return self._result(Method(found, holder), None, None) if isinstance(holder, Instance) else UNKNOWN
            case Definition(is_class=False):
                return [*stored, Method(found, holder)]
            case Variable(module, binding) if self._is_own(module):
                if isinstance(binding, Annotated):
                    typed = self._typed(binding.annotation, module, self._package.tree(module).top)
                    return stored if stored and UNKNOWN[0] not in stored else typed
                values = self.values(binding, self._package.tree(module).scope_of(binding))
                # A function that is a class's attribute takes the instance.
                return [*stored, *(UNKNOWN[0] if isinstance(v, Definition) and not v.is_class else v for v in values)]
            case _ if stores:
                return stored
            case Gap.MISSING:
                return UNKNOWN if name == "__init__" else (Absent(holder, name),)
            case Variable(module):
                return self._of(found, module, f"{class_of(holder).name}.{name}")
        libraries = [
            cls for cls in lineage if isinstance(cls, Definition) and self._package.is_library(cls.module.name)
        ]
        if isinstance(found, Gap):
            return [Opaque(cls.module.name, f"{cls.name}.{name}") for cls in libraries[:1]] or UNKNOWN
        return self._of(found, class_of(holder).module, name)

    def _result(self, callee: Value, call: ast.Call | None, scope: Scope | None) -> Values:
        match callee:
            case Standard(name) if call and scope:
                return self._standard_result(name, call, scope)
            case Definition(is_class=True) if callee.path == f"{LibraryCall.__module__}:LibraryCall" and call and scope:
                with suppress(ValueError, TypeError):
                    return (declaration(call, module_constants(scope.tree.module.outline.statements)),)
            case Definition(is_class=True):
                is_plain = not isinstance(self._sources.attribute(callee, "__new__"), Definition)
                return (
                    (Instance(callee, exact=True),) if is_plain and callee.decorators <= _PLAIN else self._any(callee)
                )
            case AnyClass(cls):
                return (Instance(cls, exact=False),)
            case LibraryCall(target):
                found = self._sources.find(target)
                return self._result(found, None, None) if isinstance(found, Definition) else UNKNOWN
            case Definition():
                return self._returned(callee, None)
            case Method(function, receiver):
                return self._returned(function, receiver)
        return UNKNOWN

    def _any(self, cls: Definition) -> Values:
        parameters = parameters_of(self._sources, cls)
        return (Instance(cls, exact=False),) if parameters and not parameters.presumed else UNKNOWN

    def _standard_result(self, name: str, call: ast.Call, scope: Scope) -> Values:
        match name, call.args:
            case "super", [] | [_, _]:
                methods = (one.definition for one in scope.outwards() if one.definition and not one.definition.is_class)
                cls = next((method.owner for method in methods if method.owner), None)
                if cls and all(last_name(given) == cls.node.name for given in call.args[:1]):
                    return (Super(cls),)
            case "getattr", [holder, ast.Constant(str(attribute))]:
                return _either(v for one in self.values(holder, scope) for v in self.attribute(one, attribute))
            case "importlib.import_module", [ast.Constant(str(module))] if not module.startswith("."):
                return (self.module(module),)
            case "functools.partial", [first, *_] if not isinstance(first, ast.Starred):
                return (Partial(call, scope),)
            case "typing.cast", [annotation, _]:
                return self._typed(annotation, scope.tree.module, scope)
        return UNKNOWN

    def _returned(self, function: Definition, receiver: Holder | None) -> Values:
        node, body = function.node, self.body(function)
        if not isinstance(node, ast.FunctionDef) or any("contextmanager" in word for word in function.decorators):
            return UNKNOWN
        if function.decorators - _PLAIN and getattr(parameters_of(self._sources, function), "presumed", True):
            return UNKNOWN
        forms: list[Function] = function.module.overloads.get(node, [node]) if function.module.is_stub else [node]
        annotations = {ast.unparse(form.returns).strip("'") if form.returns else "" for form in forms}
        if annotations == {"Self"} and receiver is not None:
            return (receiver if isinstance(receiver, Instance) else Instance(class_of(receiver), exact=False),)
        typed = UNKNOWN
        if node.returns and len(annotations) == 1:
            typed = self._typed(node.returns, function.module, body and body.parent)
        if typed == UNKNOWN and body and body.results and not any(isinstance(n, ast.Yield) for n in ast.walk(node)):
            return _either(value for result in body.results for value in self.values(result, body))
        return typed

    def _typed(self, annotation: ast.expr, module: Module, scope: Scope | None) -> Values:
        """The values that an annotation allows. `scope` is given for the package's own."""
        match annotation:
            case ast.Constant(None):
                return ()
            case ast.Constant(str(text)):
                with suppress(SyntaxError, ValueError):
                    quoted = ast.parse(text, mode="eval").body
                    return self._typed(ast.increment_lineno(quoted, END[0] - 2), module, scope)
            case ast.BinOp(left, ast.BitOr(), right):
                return _either(self._typed(left, module, scope) + self._typed(right, module, scope))
            case ast.Subscript(generic, inner) if last_name(generic) in ("Optional", "Union", "ClassVar", "Final"):
                parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
                return _either(value for part in parts for value in self._typed(part, module, scope))
            case ast.Subscript(generic, inner) if last_name(generic) in ("type", "Type"):
                instances = self._typed(inner, module, scope)
                return tuple(AnyClass(one.cls) if isinstance(one, Instance) else UNKNOWN[0] for one in instances)
            case ast.Subscript(generic):
                return self._typed(generic, module, scope)
            case ast.Name() | ast.Attribute():
                found = self._sources.evaluate(annotation, module) if scope is None else None
                classes = self.values(annotation, scope) if scope else self._of(found or Gap.UNREADABLE, module, "")
                return tuple(self._instance(cls) for cls in classes) or UNKNOWN
        return UNKNOWN

    def _instance(self, cls: Value) -> Value:
        if isinstance(cls, Definition) and isinstance(cls.node, ast.ClassDef):
            # A protocol's implementations need not derive from it, and may take more than it says.
            return UNKNOWN[0] if "Protocol" in map(last_name, cls.node.bases) else Instance(cls, exact=False)
        return cls if isinstance(cls, Opaque) and cls.reason != Opaque.reason else UNKNOWN[0]


_PLAIN = {"dataclass", "final", "staticmethod", "classmethod", "property", "cached_property", "overload"}


def _either(values: Iterable[Value]) -> Values:
    alternatives = tuple(dict.fromkeys(values))
    return alternatives if len(alternatives) <= MAX_ALTERNATIVES else UNKNOWN
