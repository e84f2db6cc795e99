"""What a name stands for, followed through imports, aliases and base classes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from importlib.util import decode_source

from core_engine.registry.source.files import Finder
from core_engine.registry.source.outline import Function, Outline


class Gap(Enum):
    MISSING = auto()
    """The source was read, and the name is not in it."""
    UNREADABLE = auto()
    """Only running the code could tell."""


@dataclass(frozen=True)
class Imported:
    module: str
    name: str | None = None


Binding = Function | ast.ClassDef | ast.expr | Imported | Gap


class Module:
    def __init__(self, name: str, text: str, is_package: bool) -> None:
        self.name = name
        self._package = name if is_package else name.rpartition(".")[0]
        self.outline = Outline(text)
        self.starred: list[str] = []
        self.names = self.bindings(self.outline.statements)
        self.dynamic = "__getattr__" in self.names or "globals()" in text or "sys.modules[" in text
        # What such a module lacks is not the news: importing it will give its own error.
        self.raises = any(isinstance(statement, ast.Raise) for statement in self.outline.statements)

    def bindings(self, statements: Iterable[ast.stmt]) -> dict[str, Binding]:
        """The last definition wins, which also passes over overloads."""
        names: dict[str, Binding] = {}
        for statement in statements:
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    names[statement.name] = statement
                case ast.Import(aliases):
                    for alias in aliases:
                        top = alias.name.partition(".")[0]
                        names[alias.asname or top] = Imported(alias.name if alias.asname else top)
                case ast.ImportFrom(relative, aliases, level):
                    anchor = self._package.rsplit(".", level - 1)[0] if level else None
                    module = ".".join(filter(None, [anchor, relative]))
                    if aliases[0].name == "*":
                        self.starred.append(module)
                    names |= {alias.asname or alias.name: Imported(module, alias.name) for alias in aliases}
                case ast.Assign([ast.Attribute(ast.Name(holder), name)]):
                    names[f"{holder}.{name}"] = Gap.UNREADABLE
                case ast.Assign(targets, value):
                    for target in targets:
                        stored = [n for n in ast.walk(target) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
                        names |= {name.id: value if name is target else Gap.UNREADABLE for name in stored}
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    names[name] = value
                case ast.If(test, body, otherwise):
                    first, second = self.bindings(body), self.bindings(otherwise)
                    names |= second | first
                    if last_name(test) != "TYPE_CHECKING":
                        names |= {
                            name: Gap.UNREADABLE for name in first if second.get(name, first[name]) != first[name]
                        }
                case ast.Try(body, handlers, otherwise, final):
                    fallbacks = [line for handler in handlers for line in handler.body]
                    names |= self.bindings([*fallbacks, *body, *otherwise, *final])
                case ast.With(body=body):
                    names |= self.bindings(body)
        return names


@dataclass(frozen=True)
class Definition:
    module: Module
    node: Function | ast.ClassDef
    owner: Definition | None = None
    """The class in whose body it stands."""

    @property
    def path(self) -> str:
        return f"{self.module.name}:{self.node.name}"

    @property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in self.node.decorator_list}


Found = Module | Definition | Gap

_EMPTY_BASES = frozenset({"object", "ABC", "Generic", "Protocol"})


def last_name(node: ast.expr) -> str:
    """ "c" for `a.b.c`, `a.b.c(x)` and `a.b.c[x]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
    return ""


class Sources:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._modules: dict[str, Module | Gap] = {}
        self._following: set[tuple[object, str]] = set()

    def find(self, target: str) -> Found:
        """`target` is "module:qualified.name"."""
        module, _, qualified = target.partition(":")
        found: Found = self.module(module)
        for name in qualified.split("."):
            found = self.attribute(found, name)
        return found

    def module(self, name: str) -> Module | Gap:
        if name not in self._modules:
            self._modules[name] = self._read(name)
        return self._modules[name]

    def evaluate(self, node: ast.expr, module: Module) -> Found:
        match node:
            case ast.Name(name) if name in module.names or module.starred:
                found = self.attribute(module, name)
                return Gap.UNREADABLE if found is Gap.MISSING else found
            case ast.Attribute(value, name):
                return self.attribute(self.evaluate(value, module), name)
            case ast.Subscript(generic):
                return self.evaluate(generic, module)
        return Gap.UNREADABLE

    def attribute(self, holder: Found, name: str) -> Found:
        if isinstance(holder, Gap):
            return holder
        if (holder, name) in self._following:  # as in `from . import x` within a package's own __init__
            submodule = self.module(f"{holder.name}.{name}") if isinstance(holder, Module) else Gap.UNREADABLE
            return submodule if isinstance(submodule, Module) else Gap.UNREADABLE
        self._following.add((holder, name))
        try:
            if isinstance(holder, Module):
                return self._of_module(holder, name)
            return self.member(self.lineage(holder), name)
        finally:
            self._following.remove((holder, name))

    def member(self, lineage: Iterable[Definition | Gap], name: str) -> Found:
        for cls in lineage:
            if isinstance(cls, Gap) or not isinstance(cls.node, ast.ClassDef):
                return Gap.UNREADABLE
            if f"{cls.node.name}.{name}" in cls.module.names:  # set after the class was defined
                return Gap.UNREADABLE
            names = cls.module.bindings(cls.node.body)
            if name in names:
                binding = names[name]
                if isinstance(binding, ast.Name) and binding.id in names:
                    binding = names[binding.id]
                return self._follow(binding, cls.module, cls)
        return Gap.MISSING

    def lineage(self, cls: Definition, heirs: tuple[Definition, ...] = ()) -> Iterator[Definition | Gap]:
        """The class and then its bases, each after all that derive from it. Bases are read only when reached."""
        yield cls
        ancestors: list[Definition | Gap] = []
        for node in cls.node.bases if isinstance(cls.node, ast.ClassDef) else ():
            if last_name(node) not in _EMPTY_BASES:
                base = self.evaluate(node, cls.module)
                if isinstance(base, Definition) and base not in (cls, *heirs):
                    ancestors += self.lineage(base, (cls, *heirs))
                else:
                    ancestors.append(Gap.UNREADABLE)
        yield from (one for i, one in enumerate(ancestors) if isinstance(one, Gap) or one not in ancestors[i + 1 :])

    def _read(self, name: str) -> Module | Gap:
        try:
            file = self._finder(name)
            if file is None:
                return Gap.MISSING
            return Gap.UNREADABLE if file.source is None else Module(name, decode_source(file.source), file.is_package)
        except (
            OSError,
            SyntaxError,
            ValueError,
            RecursionError,
            MemoryError,
        ):  # the last two: nested too deep to parse
            return Gap.UNREADABLE

    def _of_module(self, module: Module, name: str) -> Found:
        if name in module.names:
            return self._follow(module.names[name], module)
        gap = Gap.UNREADABLE if module.dynamic or module.raises else Gap.MISSING
        if (submodule := self.module(f"{module.name}.{name}")) is not Gap.MISSING:
            return submodule
        for starred in reversed(module.starred):
            found = self._follow(Imported(starred, name), module)
            if not isinstance(found, Gap):
                return found
            if found is Gap.UNREADABLE:
                gap = found
        return gap

    def _follow(self, binding: Binding, module: Module, owner: Definition | None = None) -> Found:
        match binding:
            case Gap():
                return binding
            case Imported(name, attribute):
                source = self.module(name)
                if isinstance(source, Gap):  # another distribution's, or made when the library is built
                    return Gap.UNREADABLE
                return source if attribute is None else self.attribute(source, attribute)
            case ast.expr():
                return self.evaluate(binding, module)
        return Definition(module, binding, owner)
