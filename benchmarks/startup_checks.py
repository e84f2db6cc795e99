"""What discovery and the checks add to start-up, with whatever plugins and libraries are installed.

    python benchmarks/startup_checks.py

Each sample is a fresh process. No backend is imported, so the figures are the registry's own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time


def sample() -> dict[str, float]:
    from core_engine.registry import discover

    start = time.perf_counter()
    registry = discover()
    seconds = {"discovery": time.perf_counter() - start}
    for plugin in registry.plugins:
        before = time.perf_counter()
        report = registry.checker.read(plugin)
        libraries = [f"{r.library.distribution} {r.version or 'absent'}" for r in report.libraries]
        seconds[", ".join([f"{plugin.kind} {plugin.name}", *libraries])] = time.perf_counter() - before
    return seconds | {"discovery and every plugin": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=9)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(sample()))
        return
    samples = [json.loads(subprocess.check_output([sys.executable, __file__, "--once"])) for _ in range(args.samples)]
    print(f"median of {args.samples}; start-up checks only the plugins that it considers")
    for name in samples[0]:
        print(f"{1000 * statistics.median(one[name] for one in samples):7.1f} ms  {name}")


if __name__ == "__main__":
    main()
