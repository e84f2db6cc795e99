"""The parameters of a definition, followed through constructors, decorators and forwarded **kwargs."""

import ast
import sys
from dataclasses import replace
from functools import partial

from core_engine.registry.parameters import Parameters
from core_engine.registry.source.files import top_of
from core_engine.registry.source.forwarding import Edits, edits_before, forwards_keywords, is_parameter, only_reads
from core_engine.registry.source.headers import dataclass_parameters, declared
from core_engine.registry.source.module import Gap, Imported, Module, last_name
from core_engine.registry.source.names import Definition, Found, Sources
from core_engine.registry.source.outline import Function, own_calls, own_nodes

MAX_FORWARDS = 6

_BUILT_IN_DECORATORS = ("classmethod", "staticmethod")
_STANDARD_BUT_CHANGING = ("patch", "object", "register", "property", "cached_property")


def parameters_of(
    sources: Sources, found: Found, *, bound: bool = False, receiver: Definition | Gap | None = None, depth: int = 0
) -> Parameters | None:
    """What a caller may pass, or None if the source does not tell.

    `bound`: a method is reached by its instance. `receiver` is that instance's class, or a Gap if it may be any
    subclass; by default it is the class that defines the method.
    """
    if not isinstance(found, Definition) or depth > MAX_FORWARDS:
        return None
    if isinstance(found.node, ast.ClassDef):
        return _constructor(sources, found, depth)
    if found.module.is_stub and found.node in found.module.overloads:
        return None
    parameters: Parameters | None = declared(found.node, found.module)
    if found.node.args.kwarg and not found.module.is_stub:
        parameters = _with_forwarding(sources, found, receiver or found.owner, depth)
    for decorator in reversed(found.node.decorator_list):
        parameters = parameters and _decorated(sources, found.module, decorator, parameters)
    takes_instance = bound and found.owner is not None and "staticmethod" not in found.decorators
    if parameters and (takes_instance or "classmethod" in found.decorators):
        return parameters.after(1)
    return parameters


def constructor_of(sources: Sources, cls: Definition) -> Found:
    """The method that takes a class's arguments, or the dataclass whose fields do. MISSING if it takes none."""
    for ancestor in sources.lineage(cls):
        if isinstance(ancestor, Gap) or not isinstance(ancestor.node, ast.ClassDef):
            return Gap.UNREADABLE
        if (method := sources.member([ancestor], "__init__")) is not Gap.MISSING:
            return method
        if "dataclass" in ancestor.decorators:
            return ancestor
        if (method := sources.member([ancestor], "__new__")) is not Gap.MISSING:
            return method
        if ancestor.decorators - {"final"}:
            return Gap.UNREADABLE
    return Gap.MISSING


def _constructor(sources: Sources, cls: Definition, depth: int) -> Parameters | None:
    constructor = constructor_of(sources, cls)
    if constructor is Gap.MISSING:
        parameters: Parameters | None = Parameters(home=cls.module.name)
    elif isinstance(constructor, Definition) and constructor.is_class:
        parameters = dataclass_parameters(sources, constructor)
    else:
        parameters = parameters_of(sources, constructor, bound=True, receiver=cls, depth=depth)
    is_written = isinstance(constructor, Definition) and not constructor.is_class
    for ancestor in sources.lineage(cls):
        if parameters is None or isinstance(ancestor, Gap) or not isinstance(ancestor.node, ast.ClassDef):
            continue
        for word in ancestor.node.keywords:
            if word.arg == "metaclass" and last_name(word.value) != "ABCMeta":
                if not is_written:
                    return None
                if isinstance(sources.attribute(sources.evaluate(word.value, ancestor.module), "__call__"), Definition):
                    parameters = replace(parameters, presumed=True)
        hook = sources.member([ancestor], "__init_subclass__")
        if isinstance(hook, Definition) and isinstance(hook.node, Function):
            body = ast.unparse(hook.module.outline.whole(hook.node))
            if "dataclass(" in body or "cls.__init__ =" in body:
                parameters = replace(parameters, presumed=True)
    for decorator in cls.node.decorator_list:
        if parameters and not _is_standard(cls.module, decorator) and not _returns_it(sources, cls.module, decorator):
            parameters = replace(parameters, presumed=True)
    return parameters


def _with_forwarding(sources: Sources, found: Definition, receiver: Definition | Gap | None, depth: int) -> Parameters:
    assert isinstance(found.node, Function)
    function = found.module.outline.whole(found.node)
    own, outcomes = declared(function, found.module), {}
    for call in own_calls(function):
        if forwards_keywords(function, call):
            callee, bound = _callee(sources, found, receiver, call.func)
            if isinstance(callee, Definition) and callee.module.is_stub:  # it has several forms, or more than it says
                return own
            inner = parameters_of(sources, callee, bound=bound, receiver=receiver if bound else None, depth=depth + 1)
            edits = _edits(sources, found.module, None, function, call) if inner else None
            outcomes[_merged(own, function, call, inner, edits) if inner else own] = call
    if len(outcomes) != 1:
        return own
    [(outcome, call)] = outcomes.items()
    catches = (node for node in own_nodes(function) if isinstance(node, ast.Try) and call in ast.walk(node))
    retries = any("TypeError" in ast.unparse(handler) for node in catches for handler in node.handlers)
    return own if retries else outcome


def _callee(
    sources: Sources, caller: Definition, receiver: Definition | Gap | None, node: ast.expr
) -> tuple[Found, bool]:
    """What is called, and whether it is reached by an instance."""
    assert isinstance(caller.node, Function)
    arguments = caller.node.args
    if caller.owner is not None and receiver is not None:
        match node:
            case ast.Attribute(holder, name) if any(is_parameter(holder, first) for first in arguments.args[:1]):
                return sources.attribute(receiver, name), True
            case ast.Attribute(ast.Call(ast.Name("super"), given), name):
                lineage = list(sources.lineage(receiver if isinstance(receiver, Definition) else caller.owner))
                if caller.owner not in lineage or (given and last_name(given[0]) != caller.owner.node.name):
                    return Gap.UNREADABLE, True
                return sources.member(lineage[lineage.index(caller.owner) + 1 :], name), True
    root = _root(node)
    for local in ast.walk(caller.node):
        match local:
            case ast.Name(name, ast.Store()) | ast.arg(name) if name == root:
                return Gap.UNREADABLE, False
            case ast.alias(name, alias) if (alias or name) == root:
                return Gap.UNREADABLE, False
            case ast.FunctionDef(name) | ast.ClassDef(name) if name == root and local is not caller.node:
                return Gap.UNREADABLE, False
    return sources.evaluate(node, caller.module), False


def _decorated(sources: Sources, module: Module, decorator: ast.expr, inner: Parameters) -> Parameters | None:
    """A decorator that cannot be read is presumed to keep the signature."""
    if module.is_stub or _is_standard(module, decorator):
        return inner
    definition = _decorator(sources, module, decorator)
    if not isinstance(definition, Definition) or not isinstance(definition.node, Function):
        return replace(inner, presumed=True)
    wrappers = definition.module.outline.wrappers(definition.node)
    if not wrappers:
        return inner if _returns_it(sources, module, decorator) else replace(inner, presumed=True)
    home = definition.module
    outcomes = {
        _merged(declared(wrapper, home), wrapper, call, inner, _edits(sources, home, decorator, wrapper, call))
        for wrapper, call in wrappers
    }
    if inner in outcomes:
        return inner
    if len(outcomes) > 1:
        return None
    outcome = outcomes.pop()
    hides = outcome.more_positional or outcome.more_keywords
    return replace(outcome, presumed=outcome.presumed or (hides and not inner.required <= outcome.keywords))


def _decorator(sources: Sources, module: Module, decorator: ast.expr) -> Found:
    """For an instance such as `torch.no_grad()`, the method that decorates."""
    found = sources.evaluate(decorator.func if isinstance(decorator, ast.Call) else decorator, module)
    if isinstance(found, Definition) and found.is_class:
        return sources.attribute(found, "__call__") if isinstance(decorator, ast.Call) else Gap.UNREADABLE
    return found


def _returns_it(sources: Sources, module: Module, decorator: ast.expr) -> bool:
    """Whether the decorator gives back the very thing that it is given, as one that registers or documents does."""
    definition = _decorator(sources, module, decorator)
    if not isinstance(definition, Definition) or not isinstance(definition.node, Function):
        return False
    whole = definition.module.outline.whole(definition.node)
    if "__init__" in (text := ast.unparse(whole)) or "dataclass" in text:
        return False
    for function in [whole, *(node for node in own_nodes(whole) if isinstance(node, Function))]:
        given = (function.args.posonlyargs + function.args.args)[function is whole and definition.owner is not None :]
        nodes = list(own_nodes(function))
        results = [node.value for node in nodes if isinstance(node, ast.Return)]
        rebound = any(
            isinstance(n, ast.Name) and type(n.ctx) is ast.Store and given and n.id == given[0].arg for n in nodes
        )
        if given and results and not rebound and all(result and is_parameter(result, given[0]) for result in results):
            return True
    return False


def _is_standard(module: Module, decorator: ast.expr) -> bool:
    binding = module.names.get(_root(decorator))
    if not isinstance(binding, Imported):
        return binding is None and last_name(decorator) in _BUILT_IN_DECORATORS
    is_standard = top_of(binding.module) in sys.stdlib_module_names or binding.module == "typing_extensions"
    return is_standard and last_name(decorator) not in _STANDARD_BUT_CHANGING


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Call):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return last_name(node)


def _edits(
    sources: Sources, module: Module, decorator: ast.expr | None, function: Function, call: ast.Call
) -> Edits | None:
    if not forwards_keywords(function, call):
        return None
    spelling, reads = partial(_spelling, sources, module, decorator), partial(_reads, sources, module, 0)
    return edits_before(function, call, spelling, reads)


def _reads(sources: Sources, module: Module, depth: int, call: ast.Call, dictionary: ast.arg) -> bool:
    helper = sources.evaluate(call.func, module)
    if not isinstance(helper, Definition) or not isinstance(helper.node, Function) or depth > MAX_FORWARDS:
        return False
    further = partial(_reads, sources, helper.module, depth + 1)
    is_plain = not (helper.owner or helper.module.is_stub)
    return is_plain and only_reads(helper.module.outline.whole(helper.node), call, dictionary, further)


def _spelling(sources: Sources, module: Module, decorator: ast.expr | None, key: ast.expr) -> set[str] | None:
    """A decorator's variable stands for one of the strings that it is given, and a plain helper spells its keys."""
    if isinstance(key, ast.Call):
        helper = sources.evaluate(key.func, module)
        if not isinstance(helper, Definition) or not isinstance(helper.node, Function):
            return None
        nodes = list(own_nodes(helper.module.outline.whole(helper.node)))
        loops = any(isinstance(node, ast.For | ast.While | ast.comprehension) for node in nodes)
        if loops or any(isinstance(argument, ast.Constant) for argument in key.args):
            return None
    else:
        nodes = list(ast.walk(decorator)) if decorator else []
    words = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    words |= {
        node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg and not isinstance(key, ast.Call)
    }
    return {word for word in words if word.isidentifier()} or None


def _merged(own: Parameters, function: Function, call: ast.Call, inner: Parameters, edits: Edits | None) -> Parameters:
    """`own`, the parameters of `function`, with those of `inner` that its *args and **kwargs reach through `call`."""
    if edits is None:
        return own
    starred = [arg.value for arg in call.args if isinstance(arg, ast.Starred)]
    inner = inner.after(len(call.args) - len(starred), {word.arg for word in call.keywords if word.arg})
    vararg = function.args.vararg
    rebound = any(is_parameter(n, vararg) and type(n.ctx) is ast.Store for n in own_nodes(function))  # type: ignore[attr-defined]
    if not rebound and any(is_parameter(arg, vararg) for arg in starred):
        own = replace(own, positional=own.positional + inner.positional, more_positional=inner.more_positional)
        starred.pop()
    supplied_unseen = bool(starred) or sum(word.arg is None for word in call.keywords) > 1
    defaults = {name: value for name, value in inner.defaults.items() if name not in edits.put}
    return replace(
        own,
        keywords=own.keywords | inner.keywords | edits.taken,
        required=own.required if supplied_unseen else own.required | (inner.required - edits.put),
        more_keywords=inner.more_keywords,
        defaults={**defaults, **own.defaults},
        presumed=inner.presumed or (supplied_unseen and bool(inner.required - edits.put - own.keywords)),
        home=inner.home,
    )
