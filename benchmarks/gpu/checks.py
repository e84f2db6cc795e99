"""Runs tests/gpu, and turns the outcomes into lines for compat_matrix/runs.jsonl."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Any, Literal

from core_engine.registry import discover

from benchmarks.gpu.processes import python

Outcome = Literal["passed", "failed", "skipped", "unfinished"]
BUILT_IN = ("worker:cuda", "attention:triton", "kernels:triton")


def collect(selection: str, deadline: float) -> list[str]:
    found = python("-m", "pytest", "--collect-only", "-q", "tests/gpu", "-k", selection, deadline=deadline, settings={})
    if found is None or found.returncode:
        raise SystemExit(f"pytest could not list tests/gpu\n{found.stdout + found.stderr if found else ''}")
    return [line for line in found.stdout.splitlines() if "::" in line]


def run(tests: Sequence[str], deadline: float) -> dict[str, Outcome]:
    """A process for each test: compiling takes most of the time, and a fault on the card spoils its whole process."""

    def outcome_of(test: str) -> Outcome:
        done = python("-m", "pytest", "-q", test, deadline=deadline, settings={"OMP_NUM_THREADS": "1"})
        outcome: Outcome = "unfinished"
        if done is not None and done.returncode:
            outcome = "failed"
            print(done.stdout + done.stderr, file=sys.stderr)
        elif done is not None:
            outcome = "passed" if "1 passed" in done.stdout else "skipped"
        print(f"{outcome:11}{test}", flush=True)
        return outcome

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return dict(zip(tests, pool.map(outcome_of, tests), strict=True))


def verdicts(outcomes: Mapping[str, Outcome]) -> dict[str, bool]:
    """Whether each plugin passed. One with no failure has no verdict if a test was cut short or none ran."""
    by_plugin: dict[str, set[Outcome]] = {}
    for test, outcome in outcomes.items():
        for plugin in re.findall(r"\[(\w+:\w+)", test) or BUILT_IN:
            by_plugin.setdefault(plugin, set()).add(outcome)
    return {
        plugin: "failed" not in seen
        for plugin, seen in by_plugin.items()
        if "failed" in seen or seen - {"skipped"} == {"passed"}
    }


def records(outcomes: Mapping[str, Outcome], hardware: str, torch_version: str) -> list[dict[str, Any]]:
    registry = discover()
    plugins = {f"{plugin.kind}:{plugin.name}": plugin for plugin in registry.plugins}
    return [
        {
            "plugin": name,
            "versions": registry.versions({plugins[name].kind: plugins[name].name}) | {"torch": torch_version},
            "hardware": hardware,
            "passed": passed,
            "date": date.today().isoformat(),
            "command": "python -m benchmarks.gpu",
        }
        for name, passed in verdicts(outcomes).items()
    ]
