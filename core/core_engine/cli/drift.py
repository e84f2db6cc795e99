"""Check any package's imports and calls against its libraries, without importing it or them."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from core_engine.contracts.errors import ConfigError
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.examination import Subject, archived_subject, examine, installed_subject, write_record
from core_engine.registry.drift.requirements import Demand
from core_engine.registry.drift.uses import VERDICTS, Use
from core_engine.registry.source.archive import Archive

Json = dict[str, Any]

ARCHIVE_SUFFIXES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "distributions", nargs="+", metavar="DISTRIBUTION", help="An installed one's name, a wheel or a source archive."
    )
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="ARCHIVE",
        help="Wheels or source archives of libraries, to take the place of the installed releases.",
    )
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    parser.add_argument("--unverified", action="store_true", help="Also list what source cannot settle.")
    parser.add_argument(
        "--record", action="store_true", help="Write the signatures that it uses now into the package, as tested."
    )


def run(args: Namespace) -> int:
    subjects = [_subject(word) for word in args.distributions]
    if args.record and args.json:
        raise ConfigError("--record prints no report: leave out --json")
    against = [Archive(path) for path in args.against]
    if args.record:
        print("\n".join(f"wrote {path}" for subject in subjects for path in write_record(subject, against)))
        return 0
    environment = Environment([subject.archive for subject in subjects if subject.archive])
    reports = [_report(subject, environment, against) for subject in subjects]
    if args.json:
        releases = [{"distribution": archive.distribution, "version": archive.version} for archive in against]
        print(json.dumps({"against": releases, "distributions": reports}, indent=2))
    else:
        print("\n\n".join("\n".join(_text(report, args.unverified)) for report in reports))
    return int(any(report["mismatched"] for report in reports))


def _subject(word: str) -> Subject:
    is_archive = word.endswith(ARCHIVE_SUFFIXES) or "/" in word
    subject = archived_subject(Archive(Path(word))) if is_archive else installed_subject(word)
    if not subject.packages:
        raise ConfigError(f"{subject.distribution} {subject.version} has no Python source to check")
    return subject


def _report(subject: Subject, environment: Environment, against: Sequence[Archive]) -> Json:
    uses = examine(subject, environment, against)
    environment = Environment([*against, *environment.archives])
    releases = {library: environment.release(library) for library in sorted({use.library for use in uses})}
    calls = Counter((use.library, use.verdict) for use in uses if use.kind == "call")
    libraries = [
        {"module": library, "release": release if environment.file(library) else None}
        | {"calls": {verdict: calls[library, verdict] for verdict in VERDICTS}}
        for library, release in releases.items()
        if library not in subject.packages
    ]

    versions = [(Demand(subject.distribution, one), environment.version(one.name)) for one in subject.requirements]

    def listed(use: Use) -> Json:
        return {key: value for key, value in asdict(use).items() if key != "verdict"} | {
            "release": releases[use.library]
        }

    return {
        "distribution": subject.distribution,
        "version": subject.version,
        "libraries": libraries,
        "requirements": [one.unmet_by(version) for one, version in versions if version and not one.admits(version)],
    } | {verdict: [listed(use) for use in uses if use.verdict == verdict] for verdict in reversed(VERDICTS[1:])}


def _text(report: Json, with_unverified: bool) -> Iterator[str]:
    for verdict in ("mismatched", "changed", *["unverified"] * with_unverified):
        for use in report[verdict]:
            yield f"{use['file']}:{use['line']}: {verdict}: {use['release']}: {use['message']}"
            yield from (
                f"    {label} {use[key]}" for label, key in (("code: ", "code"), ("takes:", "takes")) if use[key]
            )
    there = [library for library in report["libraries"] if library["release"]]
    counts = f"{len(report['mismatched'])} mismatched, {len(report['changed'])} changed"
    yield f"{report['distribution']} {report['version']}: {counts}"
    for library in there:
        if total := sum(library["calls"].values()):
            yield f"    {library['release']}: {library['calls']['verified']} of {total} calls verified"
    if absent := [library["module"] for library in report["libraries"] if not library["release"]]:
        yield f"    not installed, so not checked: {', '.join(absent)}"
    yield from (f"    {line}" for line in report["requirements"])
