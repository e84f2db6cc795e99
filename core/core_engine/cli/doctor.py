"""Report every plugin's state; with a model, what would be chosen and why."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from textwrap import wrap
from typing import Any

from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.registry import Registry, diagnosis
from core_engine.registry.arguments import engine_args
from core_engine.registry.registry import core_version, disabled_names
from core_engine.registry.report import DISABLE_VARIABLE, Finding, Origin, Report, explain, problems_in, status_of
from core_engine.registry.source.archive import Archive

Json = dict[str, Any]

HOOKS_SHARE_OF_TIMEOUT = 1 / 3
LIST_WIDTH = 96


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
        result["plugins"] = [_plugin(diagnosis.Diagnosis(report=r)) for r in diagnosis.against(registry, archive)]
    else:
        result["plugins"] = [_plugin(found) for found in diagnosis.diagnose(registry, timeout=args.timeout)]
        result["plugins"] += [_entry(None, e.origin.name, e.origin, [e.problem]) for e in registry.broken]
    if options.get("model"):
        result["model"] = _model(registry, options, args.timeout)
    print(json.dumps(result, indent=2) if args.json else "\n".join(_text(result)))
    return int("error" in result.get("model", ()) or any(p["status"] == "incompatible" for p in result["plugins"]))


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
        "unverified": [finding.message for finding in findings if finding.level == "unverified"],
    }


def _entry(kind: str | None, name: str, origin: Origin, findings: Sequence[Finding]) -> Json:
    identity = {"kind": kind, "name": name, "distribution": origin.distribution, "version": origin.version}
    return identity | _state(findings) | {"note": "", "model_types": [], "libraries": [], "capabilities": {}}


def _libraries(report: Report) -> list[Json]:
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


def _text(result: Json) -> Iterator[str]:
    """Plain lines that are never wrapped, so that a remedy can be pasted."""
    against = result.get("against")
    yield f"core-engine {result['core']['version']}" + (
        " with {distribution} {version}".format(**against) if against else ""
    )
    yield ""
    plugins = _families_together(result["plugins"])
    rows = [(p["kind"] or "?", p["name"], f"{p['distribution']} {p['version']}", p["status"]) for p in plugins]
    heading, *lines = _table([("KIND", "NAME", "DISTRIBUTION", "STATUS"), *rows])
    yield heading
    for line, plugin in zip(lines, plugins, strict=True):
        yield line
        yield from _indented(wrap(", ".join(plugin.get("members", ())), LIST_WIDTH, break_on_hyphens=False))
        yield from _indented(_details(plugin))
        for name, capability in plugin["capabilities"].items():
            yield from _indented([f"{name}: {capability['status']}", *_indented(_details(capability))])
    if result["disabled"]:
        yield f"\nSwitched off by {DISABLE_VARIABLE}: {', '.join(result['disabled'])}"
    if "model" in result:
        yield from _choices(result["model"])


def _families_together(plugins: list[Json]) -> list[Json]:
    """A distribution's architectures share a row, but for those of which there is more to say than `ok`."""
    groups: dict[object, list[Json]] = {}
    for number, plugin in enumerate(plugins):
        plain = plugin["kind"] == "architecture" and not plugin["capabilities"] and not any(_details(plugin))
        groups.setdefault(plugin["distribution"] if plain else number, []).append(plugin)
    return [
        group[0] | {"name": f"({len(group)})", "members": [p["name"] for p in group]} if group[1:] else group[0]
        for group in groups.values()
    ]


def _details(state: Json) -> Iterator[str]:
    for library in state["libraries"]:
        if library["version"] or library["calls"]:
            verified = list(library["calls"].values()).count("verified")
            calls = f", {verified} of {len(library['calls'])} calls verified" if library["calls"] else ""
            yield f"{library['distribution']} {library['version'] or '(no version)'}{calls}"
            yield from (f"    not needed: {p['message']}" for p in library["problems"] if p not in state["problems"])
    yield from explain(Finding("incompatible", **problem) for problem in state["problems"])
    yield from (f"unverified: {message}" for message in state["unverified"])
    if state.get("note"):
        yield f"note: {state['note']}"


def _choices(model: Json) -> Iterator[str]:
    if "error" in model:
        yield f"\n{model['name']} would not start: {model['error']}"
        return
    yield "\n{name} ({architecture}, {dtype}, blocks of {block_size}) would run on:\n".format(**model)
    for line, kind in zip(_table(list(model["chosen"].items())), model["chosen"], strict=True):
        yield line
        yield from _indented(
            f"not {r['name']}: {'; '.join(r['reasons'])}" for r in model["rejected"] if r["kind"] == kind
        )
    yield from (f"\n{advice}" for advice in model["advice"])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {part}" for line in lines for part in line.splitlines()]
