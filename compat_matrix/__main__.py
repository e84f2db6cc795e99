"""Check real releases of the plugins' libraries, and write the table."""

import argparse
import json
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from core_engine.registry import discover

from compat_matrix.index import Index
from compat_matrix.survey import survey
from compat_matrix.table import FOLDER, PAGE, RESULTS, read_runs, render


def check_releases(archives: Path) -> dict[str, Any]:
    archives.mkdir(parents=True, exist_ok=True)
    registry, index, libraries = discover(), Index(archives), {}
    for distribution, listed in tomllib.loads((FOLDER / "releases.toml").read_text("utf-8-sig")).items():
        tried = [run["versions"][distribution] for run in read_runs() if distribution in run["versions"]]
        libraries[distribution] = survey(registry, index, distribution, listed + tried)
    gpu_plugins = sorted(f"{p.kind}:{p.name}" for p in registry.plugins if "cuda" in p.descriptor.devices)
    return {"gpu_plugins": gpu_plugins, "libraries": libraries}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m compat_matrix", description=__doc__)
    parser.add_argument("--offline", action="store_true", help="only rewrite the page from the files here")
    parser.add_argument("--archives", type=Path, metavar="DIR", help="keep the downloads here, and reuse them")
    args = parser.parse_args()
    if not args.offline:
        with TemporaryDirectory() as scratch:
            RESULTS.write_text(json.dumps(check_releases(args.archives or Path(scratch)), indent=1) + "\n")
    PAGE.write_text(render(json.loads(RESULTS.read_text()), read_runs()), "utf-8")


if __name__ == "__main__":
    main()
