"""Parameters as they are written: in a function's header, or as a dataclass's fields."""

import ast

from core_engine.registry.parameters import Parameters
from core_engine.registry.source.module import Gap, Imported, Module, last_name
from core_engine.registry.source.names import Definition, Sources
from core_engine.registry.source.outline import Function


def declared(function: Function, module: Module) -> Parameters:
    args = function.args
    positional = tuple(arg.arg for arg in args.posonlyargs + args.args)
    defaults = dict(zip(reversed(positional), reversed(args.defaults), strict=False))
    defaults |= {arg.arg: default for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default}
    return Parameters(
        positional=positional,
        keywords=frozenset(arg.arg for arg in args.args + args.kwonlyargs),
        required=frozenset({*positional, *(arg.arg for arg in args.kwonlyargs)} - defaults.keys()),
        more_positional=args.vararg is not None,
        more_keywords=args.kwarg is not None,
        defaults={name: _written(value, module) for name, value in defaults.items()},
        home=module.name,
    )


def dataclass_parameters(sources: Sources, cls: Definition) -> Parameters | None:
    """None for what only goes by the name of a dataclass, as pydantic's does."""
    defaults: dict[str, str | None] = {}
    by_position: dict[str, bool] = {}
    for ancestor in reversed(list(sources.lineage(cls))):
        if isinstance(ancestor, Gap):
            return None
        decorator = next((one for one in ancestor.node.decorator_list if last_name(one) == "dataclass"), None)
        if decorator is None:
            continue
        if not _is_the_standard_one(decorator, ancestor.module) or _options(decorator).get("init") == "False":
            return None
        keyword_only = _options(decorator).get("kw_only", "False")
        for line in ancestor.node.body:
            match line:
                case ast.If() | ast.Try():
                    return None
                case ast.AnnAssign(_, kind) if last_name(kind) == "KW_ONLY":
                    keyword_only = "True"
                case ast.AnnAssign(ast.Name(name), kind, value) if "ClassVar" not in ast.unparse(kind):
                    is_field = isinstance(value, ast.Call) and last_name(value).lower().endswith("field")
                    options = _options(value) if value and is_field else {}
                    if value is None:  # an attribute that it inherits is its default
                        inherited = sources.member(list(sources.lineage(ancestor))[1:], name) is not Gap.MISSING
                        defaults[name] = defaults.get(name, "..." if inherited else None)
                    elif last_name(value) == "field" and is_field:
                        defaults[name] = options.get("default", "..." if "default_factory" in options else None)
                    else:
                        defaults[name] = _written(value, ancestor.module)
                    by_position[name] = options.get("kw_only", keyword_only) != "True"
                    if options.get("init") == "False":
                        del defaults[name]
    return Parameters(
        positional=tuple(name for name in defaults if by_position[name]),
        keywords=frozenset(defaults),
        required=frozenset(name for name, default in defaults.items() if default is None),
        defaults={name: default for name, default in defaults.items() if default is not None},
        home=cls.module.name,
    )


def _is_the_standard_one(decorator: ast.expr, module: Module) -> bool:
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    binding = module.names.get(last_name(callee.value if isinstance(callee, ast.Attribute) else callee))
    return isinstance(binding, Imported) and binding.module == "dataclasses"


def _options(call: ast.expr) -> dict[str | None, str]:
    return {word.arg: ast.unparse(word.value) for word in call.keywords} if isinstance(call, ast.Call) else {}


def _written(default: ast.expr, module: Module) -> str:
    """A module's constant counts by its value."""
    constant = module.names.get(default.id) if isinstance(default, ast.Name) else default
    if isinstance(constant, ast.Constant):
        return "..." if constant.value is ... else repr(constant.value)
    return ast.unparse(default)
