"""A subclass against the library class that it derives from."""

import ast
from collections.abc import Iterator, Sequence

from core_engine.registry.drift.arguments import Arguments
from core_engine.registry.drift.fit import Fit, fit_parameters
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.scopes import Tree
from core_engine.registry.source.module import Gap, last_name
from core_engine.registry.source.names import Definition
from core_engine.registry.source.outline import Function
from core_engine.registry.source.signatures import parameters_of

_BRANCHES = ast.If | ast.IfExp | ast.Try | ast.Match | ast.BoolOp | Function | ast.Lambda


def fit_override(package: Package, method: Definition, base: Definition, tree: Tree) -> Fit:
    """A narrower override is common and sound. It is a fault where the library itself makes a call that it refuses."""
    assert method.owner is not None
    sources = package.sources
    ours, theirs = (parameters_of(sources, one, bound=True, receiver=Gap.UNREADABLE) for one in (method, base))
    if not ours or not theirs or ours.presumed or theirs.presumed:
        return Fit(doubts=["cannot be read from source"])
    for caller, call in _calls_on_self(package, list(sources.lineage(method.owner)), method.node.name):
        arguments = Arguments(
            positional=sum(not isinstance(argument, ast.Starred) for argument in call.args),
            keywords={word.arg: (word, tree) for word in call.keywords if word.arg},
            more_positional=any(isinstance(argument, ast.Starred) for argument in call.args),
            more_keywords=any(word.arg is None for word in call.keywords),
        )
        if (faults := fit_parameters(ours, arguments).faults) and not fit_parameters(theirs, arguments).faults:
            return Fit(theirs, [f"is called by {caller.name}(), and {method.name}() {fault}" for fault in faults])
    takes_all = (ours.more_keywords or theirs.keywords <= ours.keywords) and ours.required <= theirs.required
    return Fit(theirs, doubts=[] if takes_all else [f"takes other arguments than its override {method.name}()"])


def unimplemented(package: Package, cls: Definition) -> list[Definition]:
    """A library's abstract methods that stop this class from being constructed."""
    lineage = list(package.sources.lineage(cls))
    classes = [(one, one.node) for one in lineage if isinstance(one, Definition) and isinstance(one.node, ast.ClassDef)]
    marks = {last_name(mark) for _, node in classes for mark in [*node.bases, *(word.value for word in node.keywords)]}
    if not marks & {"ABC", "ABCMeta"}:
        return []
    names = {name for one, node in classes if package.is_library(one.module.name) for name in one.module.members(node)}
    members = (package.sources.member(lineage, name) for name in sorted(names))
    return [one for one in members if isinstance(one, Definition) and "abstractmethod" in one.decorators]


def _calls_on_self(
    package: Package, lineage: Sequence[Definition | Gap], name: str
) -> Iterator[tuple[Definition, ast.Call]]:
    """The calls to `self.name` that the inherited methods always make."""
    for cls in lineage:
        if isinstance(cls, Gap) or not package.is_library(cls.module.name) or f"self.{name}(" not in cls.module.text:
            continue
        for node in cls.node.body:
            caller = package.sources.member(lineage, node.name) if isinstance(node, Function) else None
            if isinstance(node, Function) and isinstance(caller, Definition) and caller.node is node:
                pending: list[ast.AST] = list(cls.module.outline.whole(node).body)
                while pending:
                    match inner := pending.pop():
                        case ast.Call(ast.Attribute(ast.Name("self"), called)) if called == name:
                            yield caller, inner
                    pending += () if isinstance(inner, _BRANCHES) else ast.iter_child_nodes(inner)
