"""The names that one module binds, and what its text gives away about those that it makes at run time."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from importlib.util import decode_source

from core_engine.registry.source.files import ModuleFile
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
    has_fallback: bool = False


@dataclass(frozen=True)
class Annotated:
    """A variable, of which only the type is of use."""

    annotation: ast.expr


Binding = Function | ast.ClassDef | ast.expr | Imported | Annotated | Gap

_WRITES_NAMES = re.compile(r"globals\(\)|sys\.modules|\bexec\(|\bvars\(\)|^\S.*locals\(\)|__path__", re.MULTILINE)


class Module:
    def __init__(self, name: str, file: ModuleFile, *, is_stub: bool = False, whole: bool = False) -> None:
        self.name, self.file, self.is_stub = name, file, is_stub
        self.text = decode_source((file.stub if is_stub else file.source) or b"")
        self.outline = Outline(self.text, whole=whole)
        self.starred: list[str] = []
        self.stars_before: dict[str, int] = {}
        """For each name, how many of `starred` come before its last binding, and so cannot replace it."""
        self.overloads: dict[Function, list[Function]] = {}
        """For a function's last definition, all of them."""
        self._members: dict[ast.ClassDef, dict[str, Binding]] = {}
        self.names: dict[str, Binding] = {}
        for statement in self.outline.statements:
            self._bind([statement], self.names, self.stars_before)

    @cached_property
    def is_open(self) -> bool:
        """Whether it may have names that its source does not show."""
        # What a module that raises lacks is not the news: importing it will give its own error.
        raises = any(isinstance(statement, ast.Raise) for statement in self.outline.statements)
        return self.is_stub or raises or "__getattr__" in self.names or bool(_WRITES_NAMES.search(self.text))

    @cached_property
    def is_lazy(self) -> bool:
        """Whether it imports on demand what it lists for type checkers, and makes no other names."""
        lists = any(isinstance(s, ast.If) and is_type_checking(s.test) and s.body[9:] for s in self.outline.statements)
        return lists and not re.search(r"globals\(\)(?!\[[\"'])", self.text)

    def exports(self, name: str) -> bool:
        """To `import *`, as far as can be told."""
        match self.names.get("__all__"):
            case ast.List(items) | ast.Tuple(items) if self.text.count("__all__") == 1:
                return any(not isinstance(item, ast.Constant) or item.value == name for item in items)
            case None:
                return not name.startswith("_")
        return True

    def members(self, cls: ast.ClassDef) -> dict[str, Binding]:
        if cls not in self._members:
            self._members[cls] = self._bind(cls.body, {}, {})
        return self._members[cls]

    def imports(self, statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Imported]]:
        """Each name that the statement binds, with what it stands for."""
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                top = alias.name.partition(".")[0]
                yield alias.asname or top, Imported(alias.name if alias.asname else top)
            else:
                package = self.name if self.file.is_package else self.name.rpartition(".")[0]
                anchor = package.rsplit(".", statement.level - 1)[0] if statement.level else None
                yield (
                    alias.asname or alias.name,
                    Imported(".".join(filter(None, [anchor, statement.module])), alias.name),
                )

    def _bind(
        self, statements: Iterable[ast.stmt], names: dict[str, Binding], order: dict[str, int]
    ) -> dict[str, Binding]:
        for statement in statements:
            for name, binding in self._bound_by(statement, names):
                names[name], order[name] = binding, len(self.starred)
        return names

    def _bound_by(self, statement: ast.stmt, earlier: dict[str, Binding]) -> Iterator[tuple[str, Binding]]:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                before = earlier.get(statement.name)
                if isinstance(before, Function) and "overload" in map(last_name, before.decorator_list):
                    self.overloads[statement] = [*self.overloads.get(before, [before]), statement]
                if not {"setter", "deleter"} & set(map(last_name, statement.decorator_list)):
                    yield statement.name, statement
            case ast.ClassDef():
                yield statement.name, statement
            case ast.Import() | ast.ImportFrom():
                for name, imported in self.imports(statement):
                    if name == "*":
                        self.starred.append(imported.module)
                    else:
                        yield name, imported
            case ast.Assign([ast.Attribute(ast.Name(holder), name)]):
                yield f"{holder}.{name}", Gap.UNREADABLE
            case ast.Expr(ast.Call(ast.Name("setattr"), [ast.Name(holder), ast.Constant(str(name)), _])):
                yield f"{holder}.{name}", Gap.UNREADABLE
            case ast.Assign([ast.Name(name)], value):
                yield name, value
            case ast.AnnAssign(ast.Name(name), annotation, value):
                is_alias = value is not None and last_name(annotation) in ("TypeAlias", "Final")
                yield name, value if value and is_alias else Annotated(annotation)
            case ast.If(test, body, otherwise):
                first, second = self._bind(body, {}, {}), self._bind(otherwise, {}, {})
                for name, binding in (second | first).items():
                    rival = (second if name in first else first).get(name, earlier.get(name, binding))
                    settled = rival == binding or _is_none(rival) or (is_type_checking(test) and name in first)
                    yield name, binding if settled else Gap.UNREADABLE
            case ast.Try(body, handlers, otherwise, final):
                fallbacks = self._bind((line for handler in handlers for line in handler.body), {}, {})
                yield from fallbacks.items()
                for name, binding in self._bind([*body, *otherwise, *final], {}, {}).items():
                    if isinstance(binding, Imported) and handlers:
                        binding = Imported(binding.module, binding.name, has_fallback=True)
                    yield name, binding
            case ast.With(body=body):
                yield from self._bind(body, {}, {}).items()
            case ast.Expr():
                pass
            case _:
                for node in ast.walk(statement):
                    match node:
                        case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                            yield name, Gap.UNREADABLE
                        case ast.alias(name, alias):
                            yield alias or name, Gap.UNREADABLE


def last_name(node: ast.AST | None) -> str:
    """ "c" for `a.b.c`, `a.b.c(x)` and `a.b.c[x]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
    return ""


def is_type_checking(test: ast.expr) -> bool:
    return last_name(test).endswith("TYPE_CHECKING")


def _is_none(binding: Binding) -> bool:
    return isinstance(binding, ast.Constant) and binding.value is None
