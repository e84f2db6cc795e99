"""Tests and times the GPU path with no network, and records in compat_matrix/ what passed on this card."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu import checkpoints, checks
from benchmarks.gpu.processes import ROOT, on_stand_in, python

TESTS_SHARE = 0.45
"""Of the time, for the tests that run side by side."""
DRY_RUN_TESTS = "two_billion"


def measure(folder: Path, dry_run: bool, deadline: float) -> dict[str, float]:
    """Tokens a second, leaving out what failed or ran out of time, and the small checkpoint's size."""
    small_shape, large_shape = ("tiny", "tiny") if dry_run else ("1b", "7b")
    small = checkpoints.write(folder / "small", small_shape, "cuda")
    large = checkpoints.write(folder / "large", large_shape, "cuda")
    packed = checkpoints.write(folder / "packed", large_shape, "cuda", four_bits=True)
    torch.cuda.empty_cache()
    figures: dict[str, float] = {"small bytes": sum(file.stat().st_size for file in small.glob("*.safetensors"))}
    for name, kind, checkpoint in (
        ("small decode", "decode", small),
        ("large decode", "decode", large),
        ("4-bit decode", "decode", packed),
        ("batch", "batch", small),
        ("generate_batch", "transformers", small),
    ):
        # transformers uses more of CUDA than the stand-in has.
        settings = {"CUDA_VISIBLE_DEVICES": ""} if dry_run and kind == "transformers" else {}
        load = "tiny" if dry_run else "full"
        done = python("-m", "benchmarks.gpu.speed", kind, str(checkpoint), load, deadline=deadline, settings=settings)
        if done is None or done.returncode:
            print(f"{name}: {done.stderr if done else 'out of time; raise --minutes'}", file=sys.stderr)
        else:
            figures[name] = float(done.stdout.split()[-1])
            print(f"{name}: {figures[name]:.1f} tokens/s", flush=True)
    return figures


def report(figures: Mapping[str, float], bandwidth: float) -> bool:
    """Print each figure beside its target, and say whether all were met."""
    figures = {**figures, "memory's limit": bandwidth / figures["small bytes"]}
    met = True
    print("\n| measure | found | target |\n|---|---|---|")
    for title, ours, base, target in (
        ("1B decode, share of the memory bandwidth", "small decode", "memory's limit", 0.6),
        ("mixed requests, times generate_batch", "batch", "generate_batch", 1.5),
        ("7B decode in 4 bits, times bfloat16", "4-bit decode", "large decode", 2.0),
    ):
        ratio = figures[ours] / figures[base] if figures.get(ours) and figures.get(base) else None
        print(f"| {title} | {'not measured' if ratio is None else f'{ratio:.2f}'} | {target} |")
        met &= ratio is not None and ratio >= target
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="try this command on the stand-in, with tiny shapes")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop whatever is still running then (default 7.5)")
    args = parser.parse_args()
    if args.dry_run and not on_stand_in():
        os.chdir(ROOT)
        os.execv(
            sys.executable, [sys.executable, "-m", "tests.card", "-m", "benchmarks.gpu", "--minutes", str(args.minutes)]
        )
    args.dry_run = on_stand_in()
    if not torch.cuda.is_available():
        parser.error("torch finds no NVIDIA card; --dry-run needs none")
    start, allowed = time.monotonic(), 60 * args.minutes

    tests = checks.collect(DRY_RUN_TESTS if args.dry_run else "", start + allowed)
    alone = [test for test in tests if "alone_on_the_card" in test]
    outcomes = checks.run([test for test in tests if test not in alone], start + TESTS_SHARE * allowed)
    for test in alone:
        outcomes |= checks.run([test], start + allowed)
    hardware = torch.cuda.get_device_name()
    lines = "".join(json.dumps(record) + "\n" for record in checks.records(outcomes, hardware, torch.__version__))
    if not args.dry_run:
        print(lines, end="")
        with (ROOT / "compat_matrix" / "runs.jsonl").open("a") as runs:
            runs.write(lines)
        subprocess.run([sys.executable, "-m", "compat_matrix", "--offline"], cwd=ROOT, check=True)

    with TemporaryDirectory() as folder:
        figures = measure(Path(folder), args.dry_run, start + allowed)
    passed = set(outcomes.values()) <= {"passed", "skipped"}
    if args.dry_run:
        report(figures, bandwidth=0)
        print("\nA dry run on a stand-in: these figures say nothing of a GPU, and nothing was recorded.")
        return 0 if passed and len(figures) == 6 else 1
    card = torch.cuda.get_device_properties()
    met = report(figures, bandwidth=2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8)
    return 0 if passed and met else 1


if __name__ == "__main__":
    sys.exit(main())
