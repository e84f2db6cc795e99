"""A plugin's class against its contract: first in source, then as imported."""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from core_engine.contracts.descriptor import CONTRACT_VERSION
from core_engine.contracts.features import PACKED_EMBEDDINGS
from core_engine.contracts.growth import FEATURE_ARGUMENTS, FEATURE_METHODS
from core_engine.contracts.hooks import CONTRACTS
from core_engine.contracts.partial_kernels import PREPARED_BY, PartialKernels, written_operations
from core_engine.registry.blame import broken_library
from core_engine.registry.options import configured
from core_engine.registry.parameters import Parameters
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.remedies import do_without
from core_engine.registry.report import Finding, Plugin
from core_engine.registry.slips import method_slips
from core_engine.registry.source.files import installed_path
from core_engine.registry.source.names import Definition, Gap, Sources
from core_engine.registry.source.signatures import parameters_of
from core_engine.spelling import nearest

_OUR_BASES = ("core_engine.contracts.", "core_engine.executors.")
_PARTIAL = f"{PartialKernels.__module__}:{PartialKernels.__name__}"


@dataclass(frozen=True, kw_only=True)
class _Method:
    """One of the contract's methods, as the core will call it on this plugin."""

    name: str
    keywords: tuple[str, ...]
    on_class: bool
    must_be_written: bool


def read_implementation(plugin: Plugin, sources: Sources) -> list[Finding]:
    findings = [_drift(plugin, message) for message in _version_problems(plugin.descriptor.contract)]
    findings += [Finding("unverified", slip) for slip in plugin.slips]
    target, contract = plugin.descriptor.implementation, CONTRACTS[plugin.kind]
    cls = sources.find(target)
    if cls is Gap.MISSING:
        return [*findings, _drift(plugin, f"its implementation {target} does not exist")]
    if not isinstance(cls, Definition):
        return [*findings, Finding("unverified", f"{target} is not a class that can be read from source")]
    contract_path = f"{contract.__module__}:{contract.__name__}"
    if not any(isinstance(base, Gap) or base.path == contract_path for base in sources.lineage(cls)):
        findings.append(_drift(plugin, _not_derived(plugin)))

    is_partial = any(not isinstance(base, Gap) and base.path == _PARTIAL for base in sources.lineage(cls))
    for method in _methods(plugin, PartialKernels if is_partial else contract):
        label = _label(plugin, method)
        found = cls if method.name == "__init__" else sources.attribute(cls, method.name)
        inherited = isinstance(found, Definition) and found.owner is not None and found.owner.path == contract_path
        parameters = parameters_of(sources, found, bound=True)
        if found is Gap.MISSING or inherited:
            phrases = ["is not implemented"] if method.must_be_written else []
        elif not isinstance(found, Definition) or parameters is None:
            findings.append(Finding("unverified", f"{label} cannot be read from source"))
            continue
        else:
            phrases = _manner_problems(found, method) or parameters.mismatches(0, method.keywords)
            findings += [Finding("unverified", f"{label} {doubt}") for doubt in parameters.doubts(method.keywords)]
        if found is Gap.MISSING or inherited:
            phrases = [f"{phrase}{_near_miss(cls, method.name, contract)}" for phrase in phrases]
        written_in = found if isinstance(found, Definition) and not inherited else cls
        findings += [_mismatch(plugin, method, phrase, written_in.module.name) for phrase in phrases]
    return findings


def import_implementation(plugin: Plugin) -> tuple[type | None, list[Finding]]:
    """Catches what source cannot show, such as a class that is generated or patched."""
    target, contract = plugin.descriptor.implementation, CONTRACTS[plugin.kind]
    with PluginCode() as attempt:
        cls = pkgutil.resolve_name(target)
    if attempt.error is not None:
        message = f"importing {target} failed: {attempt.description}"
        if attempt.lack:
            return None, [Finding("unavailable", message, attempt.lack)]
        return None, [broken_library(attempt.error, plugin.package) or _drift(plugin, message)]
    if not (isinstance(cls, type) and issubclass(cls, contract)):
        return None, [_drift(plugin, _not_derived(plugin))]

    # A base that the core offers, such as RemoteExecutor, has methods of its own to be written.
    contract = next(b for b in cls.__mro__ if issubclass(b, contract) and b.__module__.startswith(_OUR_BASES))
    methods = list(_methods(plugin, contract))
    unwritten = sorted(set(getattr(cls, "__abstractmethods__", ())) - {method.name for method in methods})
    findings = [_drift(plugin, f"{cls.__name__}.{name}() is abstract") for name in unwritten]
    for method in methods:
        written = inspect.getattr_static(cls, method.name)
        if written is inspect.getattr_static(contract, method.name):
            phrases = ["is not implemented"] if method.must_be_written else []
        elif not callable(getattr(cls, method.name)):
            phrases = ["must be a method"]
        else:
            parameters = Parameters.of(getattr(cls, method.name))
            instance = int(inspect.isfunction(written) and not method.on_class)
            phrases = parameters.mismatches(instance, method.keywords) if parameters else []
        findings += [_mismatch(plugin, method, phrase, cls.__module__) for phrase in phrases]
    findings += [_drift(plugin, f"{cls.__name__} {phrase}") for phrase in _half_written(cls, plugin)]
    slips = [Finding("unverified", slip) for slip in method_slips(plugin.kind, cls)]
    return None if findings else configured(cls, plugin.descriptor.options), findings + slips


def _half_written(cls: type, plugin: Plugin) -> Iterator[str]:
    """Partial kernels would hand the next plugin a weight in their own layout, or be handed one in its."""
    if issubclass(cls, PartialKernels):
        written, pairs = written_operations(cls), [*PREPARED_BY.items()]
        pairs = [*pairs, *((prepare, operation) for operation, prepare in pairs)]
        pairs += [(name, "embed") for name in ("prepare_tied", "prepare_packed_embedding")]
        if PACKED_EMBEDDINGS in plugin.descriptor.features:
            pairs.append(("embed", "prepare_packed_embedding"))
        yield from (
            f"writes {one}(), and so must write {other}()" for one, other in pairs if written & {one, other} == {one}
        )


def _methods(plugin: Plugin, contract: type) -> Iterator[_Method]:
    """An optional argument, or a method of a feature, binds only the plugins that claim it: see contracts/growth.py."""
    claimed = plugin.descriptor.features
    promised = {name for feature in claimed for name in FEATURE_METHODS.get((plugin.kind, feature), ())}
    promised = set() if contract is PartialKernels else promised
    for name, function in inspect.getmembers(contract, lambda m: inspect.isfunction(m) or inspect.ismethod(m)):
        if name == "__init__" or not name.startswith("_"):
            arguments = [p for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY]
            added = [feature for feature in FEATURE_ARGUMENTS.get((plugin.kind, name), ()) if feature in claimed]
            yield _Method(
                name=name,
                keywords=(*(p.name for p in arguments if p.default is p.empty or p.name in claimed), *added),
                on_class=inspect.ismethod(function),
                must_be_written=name in promised or getattr(function, "__isabstractmethod__", False),
            )


def _version_problems(declared: str) -> list[str]:
    try:
        theirs, ours = Version(declared), Version(CONTRACT_VERSION)
    except InvalidVersion:
        return [f"it gives contract={declared!r}, which is not a version such as {CONTRACT_VERSION!r}"]
    if theirs.major == ours.major and theirs.minor <= ours.minor:
        return []
    behind = "core-engine" if theirs > ours else "the plugin"
    return [f"it was written for contract {declared}, and this core has {CONTRACT_VERSION}: {behind} is too old"]


def _near_miss(cls: Definition, name: str, contract: type) -> str:
    written = (node.name for node in getattr(cls.node, "body", ()) if isinstance(node, ast.FunctionDef))
    meant = nearest(name, [other for other in written if not hasattr(contract, other)])
    return f"; is {meant}() meant to be it?" if meant else ""


def _manner_problems(found: Definition, method: _Method) -> list[str]:
    if isinstance(found.node, ast.AsyncFunctionDef):
        return ["must not be async"]
    if found.decorators & {"property", "cached_property"}:
        return ["must be a method, not a property"]
    if method.on_class and not found.decorators & {"classmethod", "staticmethod"}:
        return ["must be a classmethod"]
    return []


def _label(plugin: Plugin, method: _Method) -> str:
    return f"{plugin.descriptor.implementation.partition(':')[2]}.{method.name}()"


def _not_derived(plugin: Plugin) -> str:
    return f"{plugin.descriptor.implementation} is not a subclass of {CONTRACTS[plugin.kind].__name__}"


def _mismatch(plugin: Plugin, method: _Method, phrase: str, module: str) -> Finding:
    arguments = ["cls" if method.on_class else "self", *(("*", *method.keywords) if method.keywords else ())]
    header = f"{'@classmethod ' if method.on_class else ''}def {method.name}({', '.join(arguments)})"
    edit = f"in {installed_path(module) or module}, write `{header}`"
    return _drift(plugin, f"{_label(plugin, method)} {phrase}", edit)


def _drift(plugin: Plugin, message: str, edit: str = "") -> Finding:
    return Finding("incompatible", message, do_without(plugin), edit)
