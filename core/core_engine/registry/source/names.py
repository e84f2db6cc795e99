"""What a name stands for, followed through imports, aliases, base classes and stubs."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from core_engine.registry.source.files import Finder, Lister, ModuleFile, is_within
from core_engine.registry.source.module import Annotated, Binding, Gap, Imported, Module, last_name
from core_engine.registry.source.outline import Function

__all__ = ["Definition", "Found", "Gap", "Sources", "Variable"]

FEW_STARS = 16
"""A module with more `import *` than this is an index of others, whose names do not clash."""

_EMPTY_BASES = frozenset({"object", "ABC", "Generic", "Protocol"})


@dataclass(frozen=True)
class Definition:
    module: Module
    node: Function | ast.ClassDef
    owner: Definition | None = None
    """The class in whose body it stands."""

    @property
    def path(self) -> str:
        return f"{self.module.name}:{self.name}"

    @property
    def name(self) -> str:
        return f"{self.owner.name}.{self.node.name}" if self.owner else self.node.name

    @property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in self.node.decorator_list}

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)


@dataclass(frozen=True)
class Variable:
    """A name that is there, and is no function, class or module as far as source shows."""

    module: Module
    binding: ast.expr | Annotated


Found = Module | Definition | Variable | Gap


class Sources:
    def __init__(self, finder: Finder, lister: Lister = lambda package: (), whole: Collection[str] = ()) -> None:
        """The packages in `whole` are parsed with their functions' bodies and their line numbers."""
        self.finder, self.lister, self._whole = finder, lister, whole
        self.files: dict[str, ModuleFile | None] = {}
        """All that the answers so far depend on."""
        self._modules: dict[tuple[str, bool], Module | Gap] = {}
        self._attributes: dict[tuple[Found, str], Found] = {}
        self._following: set[tuple[object, str]] = set()

    def find(self, target: str) -> Found:
        """`target` is "module:qualified.name"."""
        module, _, qualified = target.partition(":")
        found: Found = self.module(module)
        for name in qualified.split("."):
            found = self.attribute(found, name)
        return found

    def file(self, name: str) -> ModuleFile | None:
        if name not in self.files:
            try:
                self.files[name] = self.finder(name)
            except OSError:
                self.files[name] = ModuleFile(None, False)
        return self.files[name]

    def module(self, name: str, *, stub: bool = False) -> Module | Gap:
        """Its stub, if that is asked for or the module is compiled."""
        if (name, stub) not in self._modules:
            self._modules[name, stub] = self._read(name, stub)
        return self._modules[name, stub]

    def evaluate(self, node: ast.expr, module: Module) -> Found:
        match node:
            case ast.Name(name) if name in module.names or module.starred:
                found = self.attribute(module, name)
                return Gap.UNREADABLE if found is Gap.MISSING else found
            case ast.Attribute(value, name):
                return self.attribute(self.evaluate(value, module), name)
            case ast.Subscript(generic) if isinstance(found := self.evaluate(generic, module), Definition):
                return found if found.is_class else Gap.UNREADABLE
        return Gap.UNREADABLE

    def attribute(self, holder: Found, name: str) -> Found:
        if isinstance(holder, Gap | Variable):
            return Gap.MISSING if holder is Gap.MISSING else Gap.UNREADABLE
        if (key := (holder, name)) in self._attributes:
            return self._attributes[key]
        if key in self._following:  # as in `from . import x` within a package's own __init__
            submodule = self.module(f"{holder.name}.{name}") if isinstance(holder, Module) else Gap.UNREADABLE
            return submodule if isinstance(submodule, Module) else Gap.UNREADABLE
        self._following.add(key)
        try:
            is_module = isinstance(holder, Module)
            found = self._of_module(holder, name) if is_module else self.member(self.lineage(holder), name)  # type: ignore[arg-type]
        finally:
            self._following.remove(key)
        if not self._following:  # an answer given inside a cycle holds only there
            self._attributes[key] = found
        return found

    def member(self, lineage: Iterable[Definition | Gap], name: str) -> Found:
        for cls in lineage:
            if isinstance(cls, Gap) or not isinstance(cls.node, ast.ClassDef):
                return Gap.UNREADABLE
            if f"{cls.node.name}.{name}" in cls.module.names:  # set after the class was defined
                return Gap.UNREADABLE
            names = cls.module.members(cls.node)
            if name in names:
                binding = names[name]
                if isinstance(binding, ast.Name) and binding.id in names:
                    binding = names[binding.id]
                if isinstance(binding, ast.expr):  # whether such a function takes the instance, only its type tells
                    return Variable(cls.module, binding)
                return self._follow(binding, cls.module, cls)
        return Gap.MISSING

    def lineage(self, cls: Definition, heirs: tuple[Definition, ...] = ()) -> Iterator[Definition | Gap]:
        """The class and then its bases, each after all that derive from it. Bases are read only when reached."""
        yield cls
        ancestors: list[Definition | Gap] = []
        for node in cls.node.bases if isinstance(cls.node, ast.ClassDef) else ():
            if last_name(node) not in _EMPTY_BASES:
                base = self.evaluate(node, cls.module)
                if isinstance(base, Definition) and base.is_class and base not in (cls, *heirs):
                    ancestors += self.lineage(base, (cls, *heirs))
                else:
                    ancestors.append(Gap.UNREADABLE)
        yield from (one for i, one in enumerate(ancestors) if isinstance(one, Gap) or one not in ancestors[i + 1 :])

    def _read(self, name: str, stub: bool) -> Module | Gap:
        if (file := self.file(name)) is None:
            return Gap.MISSING
        is_stub = stub or file.source is None
        if is_stub and file.stub is None:
            return Gap.UNREADABLE
        try:
            return Module(name, file, is_stub=is_stub, whole=any(is_within(name, package) for package in self._whole))
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deep to parse
            return Gap.UNREADABLE

    def _of_module(self, module: Module, name: str) -> Found:
        found = self._in_source(module, name)
        if found is Gap.MISSING and module.is_stub:  # what a stub imports may be inside the compiled module
            return Gap.UNREADABLE
        if isinstance(found, Variable) or found is Gap.UNREADABLE:
            stub = self.module(module.name, stub=True) if not module.is_stub else None
            if (
                isinstance(stub, Module)
                and name in stub.names
                and not isinstance(typed := self.attribute(stub, name), Gap)
            ):
                return typed
        return found

    def _in_source(self, module: Module, name: str) -> Found:
        if name in module.names:
            later = module.starred[module.stars_before[name] :] if len(module.starred) <= FEW_STARS else []
            found = self._through_stars(later, name)
            return self._follow(module.names[name], module) if isinstance(found, Gap) else found
        if module.file.is_package and (submodule := self.module(f"{module.name}.{name}")) is not Gap.MISSING:
            starred = self._through_stars(module.starred, name) if len(module.starred) <= FEW_STARS else Gap.MISSING
            return starred if isinstance(starred, Definition) else submodule
        found = self._through_stars(module.starred, name)
        return Gap.UNREADABLE if found is Gap.MISSING and module.is_open else found

    def _through_stars(self, starred: list[str], name: str) -> Found:
        def unlike(module: str) -> bool:
            return not name.lower().startswith(module.rpartition(".")[2].replace("_", ""))

        gap = Gap.MISSING
        for other in sorted(starred, key=unlike) if len(starred) > FEW_STARS else reversed(starred):
            file = self.file(other)
            if file and file.source and name.encode() not in file.source and b"import *" not in file.source:
                gap = Gap.UNREADABLE if b"globals()" in file.source else gap
            elif not isinstance(source := self.module(other), Module):
                gap = Gap.UNREADABLE
            elif source.exports(name):
                found = self.attribute(source, name)
                if not isinstance(found, Gap):
                    return found
                gap = found if found is Gap.UNREADABLE else gap
        return gap

    def _follow(self, binding: Binding, module: Module, owner: Definition | None = None) -> Found:
        match binding:
            case Gap():
                return binding
            case Imported(name, attribute, has_fallback):
                source = self.module(name, stub=module.is_stub)
                source = self.module(name) if isinstance(source, Gap) else source
                if isinstance(source, Gap):  # another distribution's, or made when the library is built
                    return Gap.UNREADABLE
                found = source if attribute is None else self.attribute(source, attribute)
                return Gap.UNREADABLE if found is Gap.MISSING and has_fallback else found
            case ast.Name() | ast.Attribute() | ast.Subscript() if not isinstance(
                found := self.evaluate(binding, module), Gap
            ):
                return found
            case ast.expr() | Annotated():
                return Variable(module, binding)
        return Definition(module, binding, owner)
