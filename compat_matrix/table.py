"""The page that people read, made from results.json and runs.jsonl alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

Json = dict[str, Any]

FOLDER = Path(__file__).parent
RESULTS, RUNS, PAGE = FOLDER / "results.json", FOLDER / "runs.jsonl", FOLDER / "README.md"
ENDS = FOLDER / "ends.json"

INTRODUCTION = """\
# Which library releases work with which plugin

`python -m compat_matrix` writes this page. Run it from the repository's root with every plugin installed. It downloads
the releases in `releases.toml` and each library's newest from pip's index, and compares their source with the calls
that the plugins declare. Nothing that it downloads is installed or run. `--offline` only rewrites the page, after a
line is added to `runs.jsonl`. For a release that is not listed, use `core-engine doctor --against ARCHIVE`.

| result | means |
|---|---|
| ran and passed | the plugin's tests ran with this release, on the hardware named |
| signatures match | every declared call fits the release's source; nothing was run |
| signatures match in part | no call is known to fail, and the source cannot show that some fit |
| known broken | a call does not fit, a run failed, or the plugin declares the release broken |

Start-up refuses a release that is outside the supported range, whatever its result.
"""

STAND_IN = """\
CI runs `worker:cuda`, `attention:triton` and `kernels:triton` on a [stand-in for a card](../docs/stand-in.md): a CPU
with Triton's interpreter, in float16 and float32. `attention:flashinfer` and `attention:flash_attn` run only against
imitations of their libraries. Neither is a run on a GPU, and neither is ever recorded below. A run of
`triton's interpreter` tries each program against `reference` in float16, and says nothing of the compiled code.
"""

RANGES = """\
## Both ends of each range

`python -m compat_matrix --run LIBRARY` installs the lowest and the newest release in a temporary environment, runs the
tests that [ends.toml](ends.toml) names, and records the result. torch takes about 3 GB of downloads for each end. The
core's other dependencies are run at their lowest by `scripts/floors`.

| library | used by | range | lowest | newest |
|---|---|---|---|---|"""


def read_runs() -> list[Json]:
    return [json.loads(line) for line in RUNS.read_text("utf-8-sig").splitlines() if line.strip()]


def within(version: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(version, prereleases=True)


def render(results: Json, runs: list[Json], ranges: Json) -> str:
    lines = [INTRODUCTION, RANGES, *(_range(name, entry, runs) for name, entry in ranges.items()), ""]
    lines += _runs(results["gpu_plugins"], runs)
    for distribution, library in results["libraries"].items():
        lines += [f"\n## {distribution}\n", f"`{library['plugin']}` supports `{library['supported']}`.\n"]
        lines += ["| release | in range | result |", "|---|---|---|"]
        for version in library["releases"]:
            own = [run for run in runs if run["plugin"] == library["plugin"] and _used(run, distribution, version)]
            in_range = "yes" if within(version, library["supported"]) else "no"
            lines.append(_row(version, in_range, "; ".join(_results(library, version, own))))
    return "\n".join(lines) + "\n"


def _range(distribution: str, entry: Json, runs: list[Json]) -> str:
    def outcome(version: str) -> str:
        own = (run for run in runs if run["plugin"] in (*entry["users"], f"{distribution}'s interpreter"))
        latest = {run["hardware"]: run["passed"] for run in own if _used(run, distribution, version)}
        told = [f"{'passed' if passed else '**failed**'} on {hardware}" for hardware, passed in latest.items()]
        return f"{version}: {'; '.join(told) or '**never run**'}"

    users = ", ".join(f"`{user}`" for user in entry["users"])
    return _row(distribution, users, f"`{entry['supported']}`", outcome(entry["lowest"]), outcome(entry["newest"]))


def _used(run: Json, distribution: str, version: str) -> bool:
    return distribution in run["versions"] and Version(run["versions"][distribution]).public == version


def _results(library: Json, version: str, runs: list[Json]) -> Iterator[str]:
    release = library["releases"][version]
    declared = [broken for broken in library["broken"] if within(version, broken["versions"])]
    latest = {run["hardware"]: run["passed"] for run in runs}
    if passed := [hardware for hardware in latest if latest[hardware]]:
        yield f"**ran and passed** on {', '.join(passed)}"
    elif not release["mismatches"]:
        doubts = release["unverified"]
        yield f"signatures match in part: {_some(doubts)}" if doubts else "signatures match"
    if release["mismatches"]:
        yield f"**known broken**, because {_some(release['mismatches'])}"
    for broken in declared:
        beside = f" beside `{broken['beside']}`" if broken["beside"] else ""
        yield f"**known broken**{beside}, because {broken['reason']}"
    yield from (f"**known broken**, because it failed on {hardware}" for hardware in latest if not latest[hardware])


def _some(phrases: list[str]) -> str:
    return f"`{phrases[0]}`" + (f" and {len(phrases) - 1} more in results.json" if phrases[1:] else "")


def _runs(gpu_plugins: list[str], runs: list[Json]) -> Iterator[str]:
    yield "## Recorded runs\n"
    if untried := [name for name in gpu_plugins if not any(run["plugin"] == name for run in runs)]:
        yield f"**Never run on a GPU:** {', '.join(f'`{name}`' for name in untried)}.\n"
    yield STAND_IN
    yield "| plugin | with | hardware | date | result | command |\n|---|---|---|---|---|---|"
    for run in runs:
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        result = "passed" if run["passed"] else "failed"
        yield _row(f"`{run['plugin']}`", versions, run["hardware"], run["date"], result, f"`{run['command']}`")


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
