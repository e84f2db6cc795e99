"""One call's arguments against one signature."""

import re
from dataclasses import dataclass, field, replace

from core_engine.registry.drift.arguments import Arguments
from core_engine.registry.parameters import Parameters
from core_engine.registry.source.files import top_of
from core_engine.registry.source.headers import declared
from core_engine.registry.source.names import Definition, Gap, Sources
from core_engine.registry.source.outline import Function
from core_engine.registry.source.signatures import constructor_of, parameters_of

_LOOSE_STUBS = ("torch", "numpy")
"""Their compiled functions take older forms and other spellings, which their stubs leave out."""
_OTHER_SPELLINGS = ("axis", "keepdims", "x", "a", "x1", "x2")


@dataclass(frozen=True)
class Fit:
    parameters: Parameters | None = None
    faults: list[str] = field(default_factory=list)
    """Why it raises TypeError, as phrases that follow the function's name."""
    doubts: list[str] = field(default_factory=list)
    suspicions: list[str] = field(default_factory=list)
    """What would be faults, if source showed everything."""

    def adding(self, faults: list[str]) -> "Fit":
        if self.parameters and self.parameters.presumed:
            return replace(self, suspicions=self.suspicions + faults)
        return replace(self, faults=self.faults + faults)


def fit(
    sources: Sources, callee: Definition, arguments: Arguments, *, bound: bool, receiver: Definition | Gap | None
) -> Fit:
    function = constructor_of(sources, callee) if callee.is_class else callee
    if isinstance(function, Definition) and isinstance(function.node, Function) and function.module.is_stub:
        takes_first = "classmethod" in function.decorators or callee.is_class
        takes_first |= bound and function.owner is not None and "staticmethod" not in function.decorators
        forms = function.module.overloads.get(function.node, [function.node])
        return _fit_stub(function, [declared(form, function.module).after(takes_first) for form in forms], arguments)
    parameters = parameters_of(sources, callee, bound=bound, receiver=receiver)
    return fit_parameters(parameters, arguments) if parameters else Fit(doubts=["cannot be read from source"])


def fit_parameters(parameters: Parameters, arguments: Arguments) -> Fit:
    given = list(arguments.keywords)
    may_be_given = parameters.required if arguments.more_keywords else arguments.possible
    lenient = parameters.required - may_be_given - {*(parameters.positional if arguments.more_positional else ())}
    faults = replace(parameters, required=lenient).mismatches(arguments.positional, given)
    if parameters.presumed:
        return Fit(parameters, doubts=["is behind a decorator or metaclass that cannot be read"], suspicions=faults)
    every = [*given, *sorted(arguments.possible - {*given})]
    doubts = parameters.doubts(every) or parameters.mismatches(arguments.positional, every)
    if arguments.more_keywords or arguments.more_positional:
        doubts = ["is given arguments that source does not show"]
    passes_on = parameters.more_positional and parameters.more_keywords
    if passes_on and (arguments.positional > len(parameters.positional) or not parameters.keywords):
        doubts = doubts or ["takes any arguments, and source does not show where they go"]
    return Fit(parameters, faults, [] if faults else doubts)


def _fit_stub(function: Definition, forms: list[Parameters], arguments: Arguments) -> Fit:
    """A stub is a claim about code. Where it may be incomplete, only a keyword that it never spells is a fault."""
    fits = [fit_parameters(form, arguments) for form in forms]
    best = min(fits, key=lambda one: (len(one.faults), len(one.doubts)))
    if len(forms) > 1:  # there is no telling which form the call means, and so none to record
        best = replace(best, parameters=best.parameters if best.faults else None)
    stub = function.module
    if best.faults and (forms[1:] or stub.file.source is not None or top_of(stub.name) in _LOOSE_STUBS):
        unspelt = [word for word in arguments.keywords if not re.search(rf"\b{word}\b", stub.text)]
        if any(form.more_keywords for form in forms) or not set(unspelt) - set(_OTHER_SPELLINGS):
            return Fit(doubts=["fits none of the forms in its stub, which may be incomplete"], suspicions=best.faults)
    return best
