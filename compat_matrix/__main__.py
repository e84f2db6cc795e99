"""Check real releases of the plugins' libraries, and write the table."""

import argparse
import json
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_engine.registry import discover

from compat_matrix import ends
from compat_matrix.index import Index
from compat_matrix.survey import survey
from compat_matrix.table import ENDS, FOLDER, PAGE, RESULTS, RUNS, read_runs, render


def check_releases(archives: Path) -> dict[str, Any]:
    archives.mkdir(parents=True, exist_ok=True)
    registry, index, libraries = discover(), Index(archives), {}
    for distribution, listed in tomllib.loads((FOLDER / "releases.toml").read_text("utf-8-sig")).items():
        tried = [run["versions"][distribution] for run in read_runs() if distribution in run["versions"]]
        libraries[distribution] = survey(registry, index, distribution, listed + tried)
    gpu_plugins = sorted(f"{p.kind}:{p.name}" for p in registry.plugins if "cuda" in p.descriptor.devices)
    return {"gpu_plugins": gpu_plugins, "libraries": libraries}


def run_ends(distributions: list[str], which: list[str]) -> None:
    ranges = json.loads(ENDS.read_text())
    for distribution in distributions:
        entry = ranges[distribution]
        for version in dict.fromkeys(entry[end] for end in which):
            record = ends.run(distribution, version, entry["users"][0])
            with RUNS.open("a") as runs:
                runs.write(json.dumps(record) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m compat_matrix", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--offline", action="store_true", help="only rewrite the page from the files here")
    parser.add_argument("--archives", type=Path, metavar="DIR", help="keep the downloads here, and reuse them")
    mode.add_argument(
        "--run", nargs="+", choices=ends.RECIPES, help="in place of reading source, run tests at both ends of these"
    )
    parser.add_argument("--end", choices=("lowest", "newest"), help="with --run, only this one")
    args = parser.parse_args()
    if not args.offline:
        with TemporaryDirectory() as scratch:
            ENDS.write_text(json.dumps(ends.find_ends(discover(), Index(Path(scratch))), indent=1) + "\n")
            if args.run:
                run_ends(args.run, [args.end] if args.end else ["lowest", "newest"])
            else:
                RESULTS.write_text(json.dumps(check_releases(args.archives or Path(scratch)), indent=1) + "\n")
    PAGE.write_text(render(json.loads(RESULTS.read_text()), read_runs(), json.loads(ENDS.read_text())), "utf-8")


if __name__ == "__main__":
    main()
