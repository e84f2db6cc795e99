"""What the self-test adds to a first start and to a later one.

    python -m benchmarks.self_test MODEL [ENGINE FLAGS]

Each sample is a fresh process, timed around the self-test with its imports. It reads no weights.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.registry import choose_backends, discover
from core_engine.registry.arguments import engine_args
from core_engine.registry.cache import FOLDER_VARIABLE
from core_engine.registry.description import describe_model
from core_engine.runner.self_tests import self_test


def sample(options: argparse.Namespace) -> float:
    args = engine_args(**engine_options(options))
    registry = discover(args.plugin_options)
    choices = choose_backends(registry, args, describe_model(args, registry))
    worker = registry.load("worker", choices.names["worker"])(spec=choices.device)
    start = time.perf_counter()
    self_test(registry, choices.names, choices.kernels, choices.setup, worker)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_engine_arguments(parser)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(sample(options))
        return
    seconds: dict[str, list[float]] = {"first start": [], "later start": []}
    for _ in range(options.samples):
        with TemporaryDirectory() as cache:
            for samples in seconds.values():
                command = [sys.executable, "-m", "benchmarks.self_test", *sys.argv[1:], "--once"]
                samples.append(float(subprocess.check_output(command, env=os.environ | {FOLDER_VARIABLE: cache})))
    for name, samples in seconds.items():
        print(f"{name}: {statistics.median(samples):.3f} s, the median of {len(samples)}")


if __name__ == "__main__":
    main()
