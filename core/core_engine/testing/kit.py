"""Runs one plugin's cases."""

import pkgutil
from collections.abc import Callable
from unittest import SkipTest

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.hooks import CONTRACTS, Kind
from core_engine.registry import discover
from core_engine.registry.report import explain, problems_in, status_of
from core_engine.testing.cases import Unavailable, run_cases
from core_engine.testing.report import Report, Result
from core_engine.testing.subject import DTYPES, Subject


def check(
    kind: Kind,
    name: str,
    *,
    device: str = "auto",
    dtype: str | None = None,
    match: str = "",
    on_result: Callable[[Result], object] | None = None,
) -> Report:
    """Run the cases for every feature that an installed plugin claims. PluginError if it is incompatible.

    `device` names a worker plugin. `dtype` keeps to one dtype, and `match` to the cases whose names contain it.
    """
    if kind not in CONTRACTS:
        raise ConfigError(f"there is no kind of plugin called {kind!r}; choose one of {', '.join(CONTRACTS)}")
    if dtype not in (None, *DTYPES):
        raise ConfigError(f"dtype is {dtype!r}; choose one of {', '.join(DTYPES)}")
    registry = discover()
    plugin = registry.find(kind, name)
    _, findings = registry.checker.load(plugin)
    if status_of(findings) == "unavailable":
        return Report(subject=_title(kind, name), unavailable="\n  ".join(explain(problems_in(findings))))
    subject = Subject(
        registry=registry,
        implementation=registry.load(kind, name),
        descriptor=plugin.descriptor,
        device=device,
        dtypes=(dtype,) if dtype else DTYPES,
    )
    return check_subject(kind, subject, match=match, on_result=on_result)


def assert_conforms(kind: Kind, name: str, *, device: str = "auto", dtype: str | None = None, match: str = "") -> None:
    """`check` as a test: it fails with the report, and is skipped on a machine without its device or library."""
    __tracebackhide__ = True
    report = check(kind, name, device=device, dtype=dtype, match=match)
    if report.unavailable is not None:
        raise SkipTest(str(report))
    if not report.passed:
        raise AssertionError(str(report))


def check_subject(
    kind: Kind, subject: Subject, *, match: str = "", on_result: Callable[[Result], object] | None = None
) -> Report:
    title = _title(kind, subject.descriptor.name)
    # Most kinds' cases import torch, which the processes that an executor's cases start are spared.
    cases = pkgutil.resolve_name(f"core_engine.testing.{kind}:cases")
    results = []
    try:
        for result in run_cases(case for case in cases(subject) if match in case.name):
            results.append(result)
            if on_result is not None:
                on_result(result)
    except Unavailable as reason:
        return Report(subject=title, unavailable=str(reason))
    return Report(subject=title, results=tuple(results))


def _title(kind: Kind, name: str) -> str:
    return f"{kind} backend {name!r}"
