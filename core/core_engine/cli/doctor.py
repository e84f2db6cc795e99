"""Report the state of the core and of every plugin; with a model, what would be chosen and why."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from core_engine.cli.doctor_text import Json, report_text
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.registry import Registry, diagnosis
from core_engine.registry.arguments import engine_args
from core_engine.registry.core_checks import CoreReport
from core_engine.registry.registry import core_version, disabled_names
from core_engine.registry.report import Finding, Origin, Report, problems_in, status_of, warnings_in
from core_engine.registry.source.archive import Archive

HOOKS_SHARE_OF_TIMEOUT = 1 / 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="ARCHIVE",
        help="Say whether this wheel or source archive of a library would fit, without installing or running it.",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="How long a plugin's imports may take; its hooks get a third of it. Default: 60.",
    )
    add_engine_arguments(parser, model_required=False)


def run(args: Namespace) -> int:
    options = engine_options(args)
    if args.against and options.get("model"):
        raise ConfigError("--against checks a library, whatever the model: give one or the other")
    archive = args.against and Archive(args.against)
    registry = diagnosis.discover_in_isolation(timeout=args.timeout * HOOKS_SHARE_OF_TIMEOUT)
    result: Json = {"core": {"version": core_version()}, "disabled": disabled_names()}
    if archive:
        result["against"] = {"distribution": archive.distribution, "version": archive.version}
        core, reports = diagnosis.against(registry, archive)
        result["plugins"] = [_plugin(diagnosis.Diagnosis(report=report)) for report in reports]
    else:
        result["plugins"] = [_plugin(found) for found in diagnosis.diagnose(registry, timeout=args.timeout)]
        result["plugins"] += [_entry(None, e.origin.name, e.origin, [e.problem]) for e in registry.broken]
        core = diagnosis.diagnose_core(registry, timeout=args.timeout)
    result["core"] |= _state(core.findings) | {"libraries": _libraries(core)}
    if options.get("model"):
        result["model"] = _model(registry, options, args.timeout)
    statuses = [state["status"] for state in (result["core"], *result["plugins"])]
    result["ok"] = "incompatible" not in statuses and "error" not in result.get("model", ())
    print(json.dumps(result, indent=2) if args.json else "\n".join(report_text(result)))
    return int(not result["ok"])


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise ArgumentTypeError("must be above 0 and at most 86400")
    return float(text)


def _problem(problem: Finding) -> Json:
    return {"message": problem.message, "remedy": problem.remedy} | ({"edit": problem.edit} if problem.edit else {})


def _state(findings: Sequence[Finding]) -> Json:
    return {
        "status": status_of(findings),
        "problems": [_problem(problem) for problem in problems_in(findings)],
        "warnings": [_problem(warning) for warning in warnings_in(findings)],
        "unverified": [finding.message for finding in findings if finding.level == "unverified"],
    }


def _entry(kind: str | None, name: str, origin: Origin, findings: Sequence[Finding]) -> Json:
    identity = {"kind": kind, "name": name, "distribution": origin.distribution, "version": origin.version}
    return identity | _state(findings) | {"note": "", "model_types": [], "libraries": [], "capabilities": {}}


def _libraries(report: Report | CoreReport) -> list[Json]:
    return [
        {
            "distribution": r.distribution,
            "version": r.version,
            "supported": r.library.versions,
            "calls": r.calls,
            "problems": _state(r.findings)["problems"],
        }
        for r in report.libraries
    ]


def _plugin(found: diagnosis.Diagnosis) -> Json:
    plugin = found.report.plugin
    return _entry(plugin.kind, plugin.name, plugin.origin, found.report.findings) | {
        "note": plugin.descriptor.note,
        "model_types": plugin.descriptor.model_types,
        "libraries": _libraries(found.report),
        "capabilities": {
            name: _state(report.findings) | {"libraries": _libraries(report)}
            for name, report in found.capabilities.items()
        },
    }


def _model(registry: Registry, options: Json, timeout: float) -> Json:
    try:
        args = engine_args(**options)
        choices = diagnosis.choose_in_isolation(registry, args, timeout=timeout)
    except EngineError as error:
        return {"name": options["model"], "error": str(error)}
    return {
        "name": args.model,
        "architecture": choices.setup.model.model_type,
        "dtype": choices.setup.model.dtype,
        "block_size": choices.setup.block_size,
        "chosen": choices.names,
        "rejected": [asdict(rejection) for rejection in choices.rejected],
        "advice": choices.advice,
    }
