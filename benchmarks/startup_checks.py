"""What discovery and the checks of source add to a real start, with an empty cache and with a full one.

    python benchmarks/startup_checks.py MODEL

Each sample is a fresh process that starts the engine. Timers run around discovery, around the checks of each plugin
that is considered, and around the core's own check, which on a first start is the wait for another process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from core_engine import LLM
from core_engine.engine import startup
from core_engine.registry import discover
from core_engine.registry.cache import FOLDER_VARIABLE
from core_engine.registry.checks import Checker
from core_engine.registry.core_checks import checking_core


def sample(model: str) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    @contextmanager
    def timed_core(*args: Any) -> Iterator[None]:
        context = checking_core(*args)
        timed("core", context.__enter__)()
        yield
        timed("core", context.__exit__)(None, None, None)

    with (
        patch.multiple(startup, discover=timed("discovery", discover), checking_core=timed_core),
        patch.object(Checker, "read", timed("plugins", Checker.read)),
    ):
        LLM(model, max_model_len=64, kv_cache_memory_bytes=2**26)
    return seconds | {"together": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(sample(args.model)))
        return
    samples = defaultdict(list)
    for _ in range(args.samples):
        with TemporaryDirectory() as folder:
            for start in ("first", "warm"):
                command, environment = [sys.executable, __file__, args.model, "--once"], {FOLDER_VARIABLE: folder}
                samples[start].append(json.loads(subprocess.check_output(command, env=os.environ | environment)))
    for start, runs in samples.items():
        medians = (f"{name} {statistics.median(run[name] for run in runs):.3f} s" for name in runs[0])
        print(f"{start} start, median of {args.samples}: {', '.join(medians)}")


if __name__ == "__main__":
    main()
