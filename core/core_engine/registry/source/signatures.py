"""The parameters of a definition, followed through decorators and forwarded **kwargs."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from core_engine.registry.parameters import Parameters
from core_engine.registry.source.names import Definition, Found, Gap, Imported, Sources, last_name
from core_engine.registry.source.outline import Function, own_calls

MAX_FORWARDS = 6


def parameters_of(sources: Sources, found: Found, *, bound: bool = False, depth: int = 0) -> Parameters | None:
    """What a caller may pass, or None if the source does not tell. `bound`: a method is reached by its instance."""
    if not isinstance(found, Definition) or depth > MAX_FORWARDS:
        return None
    if isinstance(found.node, ast.ClassDef):
        return _constructor(sources, found, depth)
    parameters: Parameters | None = _declared(found.node)
    if found.node.args.kwarg:
        parameters = _with_forwarding(sources, found, found.module.outline.whole(found.node), depth)
    for decorator in reversed(found.node.decorator_list):
        parameters = parameters and _decorated(sources, found, decorator, parameters)
    takes_instance = bound and found.owner is not None and "staticmethod" not in found.decorators
    if parameters and (takes_instance or "classmethod" in found.decorators):
        return parameters.after(1)
    return parameters


def _declared(function: Function) -> Parameters:
    args = function.args
    positional = tuple(arg.arg for arg in args.posonlyargs + args.args)
    required = [arg.arg for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None]
    return Parameters(
        positional=positional,
        keywords=frozenset(arg.arg for arg in args.args + args.kwonlyargs),
        required=frozenset([*positional[: len(positional) - len(args.defaults)], *required]),
        more_positional=args.vararg is not None,
        more_keywords=args.kwarg is not None,
    )


def _constructor(sources: Sources, cls: Definition, depth: int) -> Parameters | None:
    for ancestor in sources.lineage(cls):
        if isinstance(ancestor, Gap) or not isinstance(ancestor.node, ast.ClassDef):
            return None
        if any(word.arg == "metaclass" and last_name(word.value) != "ABCMeta" for word in ancestor.node.keywords):
            return None
        for name in ("__init__", "__new__"):
            if (method := sources.member([ancestor], name)) is not Gap.MISSING:
                return parameters_of(sources, method, bound=True, depth=depth)
        if "dataclass" in ancestor.decorators:
            return _dataclass_fields(sources, ancestor)
        if ancestor.decorators:
            return None
    return Parameters()


def _dataclass_fields(sources: Sources, cls: Definition) -> Parameters | None:
    required: dict[str, bool] = {}
    for ancestor in reversed(list(sources.lineage(cls))):
        if isinstance(ancestor, Gap):
            return None
        for line in ancestor.node.body if "dataclass" in ancestor.decorators else ():
            match line:
                case ast.AnnAssign(ast.Name(name), kind, value) if last_name(kind) not in ("ClassVar", "KW_ONLY"):
                    required[name] = value is None
                    if isinstance(value, ast.Call) and last_name(value) == "field":
                        options = {word.arg: ast.unparse(word.value) for word in value.keywords}
                        required[name] = not options.keys() & {"default", "default_factory"}
                        if options.get("init") == "False":
                            del required[name]
    by_keyword_only = any("kw_only=True" in ast.unparse(decorator) for decorator in cls.node.decorator_list)
    return Parameters(
        positional=() if by_keyword_only else tuple(required),
        keywords=frozenset(required),
        required=frozenset(name for name in required if required[name]),
    )


def _with_forwarding(sources: Sources, found: Definition, function: Function, depth: int) -> Parameters:
    outcomes = set()
    for call in own_calls(function):
        if _forwards_keywords(function, call):
            callee, bound = _callee(sources, found, function, call.func)
            inner = parameters_of(sources, callee, bound=bound, depth=depth + 1)
            outcomes.add(_merged(function, call, inner) if inner else _declared(function))
    return outcomes.pop() if len(outcomes) == 1 else _declared(function)


def _callee(sources: Sources, caller: Definition, function: Function, node: ast.expr) -> tuple[Found, bool]:
    """What is called, and whether it is reached by an instance."""
    if caller.owner is not None:
        instance = _declared(function).positional[:1]
        match node:
            case ast.Attribute(ast.Name(holder), name) if (holder,) == instance:
                return sources.attribute(caller.owner, name), True
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return sources.member(list(sources.lineage(caller.owner))[1:], name), True
    return sources.evaluate(node, caller.module), False


def _decorated(sources: Sources, found: Definition, decorator: ast.expr, inner: Parameters) -> Parameters | None:
    """Another distribution's decorator is taken to keep the signature, until the import shows otherwise."""
    root = callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    while isinstance(root, ast.Attribute):
        root = root.value
    binding = found.module.names.get(last_name(root))
    if isinstance(binding, Imported) and binding.module.partition(".")[0] != found.module.name.partition(".")[0]:
        return inner
    definition = sources.evaluate(callee, found.module)
    if not isinstance(definition, Definition) or isinstance(definition.node, ast.ClassDef):
        return inner
    outcomes = set()
    for wrapper, call in definition.module.outline.wrappers(definition.node):
        if (outcome := _merged(wrapper, call, inner)) == inner:
            return inner
        outcomes.add(outcome)
    return None if len(outcomes) > 1 else next(iter(outcomes), inner)


def _is(node: ast.AST, parameter: ast.arg | None) -> bool:
    return parameter is not None and isinstance(node, ast.Name) and node.id == parameter.arg


def _forwards_keywords(function: Function, call: ast.Call) -> bool:
    return any(word.arg is None and _is(word.value, function.args.kwarg) for word in call.keywords)


def _merged(function: Function, call: ast.Call, inner: Parameters) -> Parameters:
    """The parameters of `function`, with those of `inner` that its *args and **kwargs reach through `call`."""
    own = _declared(function)
    edits = _edits(function, call) if _forwards_keywords(function, call) else None
    if edits is None:
        return own
    taken, put = edits
    starred = [arg.value for arg in call.args if isinstance(arg, ast.Starred)]
    inner = inner.after(len(call.args) - len(starred), {word.arg for word in call.keywords if word.arg})
    if any(_is(arg, function.args.vararg) for arg in starred):
        own = replace(own, positional=own.positional + inner.positional, more_positional=inner.more_positional)
        starred.pop()
    supplied_unseen = bool(starred) or sum(word.arg is None for word in call.keywords) > 1
    return replace(
        own,
        keywords=own.keywords | inner.keywords | taken,
        required=own.required if supplied_unseen else own.required | (inner.required - put),
        more_keywords=inner.more_keywords,
    )


def _may_precede(node: ast.AST, call: ast.Call) -> Iterator[ast.AST]:
    """The nodes under `node`, but for branches that return without making the call."""
    yield node
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.If(test, [*_, ast.Return() | ast.Raise()] as body, otherwise):
            if not any(call in ast.walk(statement) for statement in body):
                children = [test, *otherwise]
    for child in children:
        yield from _may_precede(child, call)


def _edits(function: Function, call: ast.Call) -> tuple[set[str], set[str]] | None:
    """The keys that it takes out of its **kwargs and those that it puts in, or None if they are not literals."""
    kwargs = function.args.kwarg
    taken: set[str] = set()
    put: set[str] = set()
    for node in _may_precede(function, call):
        match node:
            case ast.Call(ast.Attribute(holder, "pop" | "setdefault" as method), [key, *_]) if _is(holder, kwargs):
                keys = taken if method == "pop" else put
            case ast.Subscript(holder, key, ast.Del() | ast.Store() as context) if _is(holder, kwargs):
                keys = taken if isinstance(context, ast.Del) else put
            case ast.Call(ast.Attribute(holder, "update" | "clear" | "popitem")) if _is(holder, kwargs):
                return None
            case ast.Name(ctx=ast.Store()) if _is(node, kwargs):
                return None
            case _:
                continue
        if not isinstance(key, ast.Constant):
            return None
        keys.add(str(key.value))
    return taken, put
