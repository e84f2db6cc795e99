"""Tests and times the GPU path with no network, and records in compat_matrix/ what passed on this card."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu import checkpoints, checks
from benchmarks.gpu.processes import ROOT, python

TESTS_SHARE = 0.45
"""Of the time, for the tests that run side by side."""
DRY_RUN_TESTS = "two_billion or (tiny_model and qwen3) or alone"


def measure(folder: Path, device: str, deadline: float) -> dict[str, float]:
    """Tokens a second, leaving out what failed or ran out of time, and the small checkpoint's size."""
    small_shape, large_shape = ("1b", "7b") if device == "cuda" else ("tiny", "tiny")
    small = checkpoints.write(folder / "small", small_shape, device)
    large = checkpoints.write(folder / "large", large_shape, device)
    packed = checkpoints.write(folder / "packed", large_shape, device, four_bits=True)
    torch.cuda.empty_cache()
    figures: dict[str, float] = {"small bytes": sum(file.stat().st_size for file in small.glob("*.safetensors"))}
    for name, kind, checkpoint in (
        ("small decode", "decode", small),
        ("large decode", "decode", large),
        ("4-bit decode", "decode", packed),
        ("batch", "batch", small),
        ("generate_batch", "transformers", small),
    ):
        done = python("-m", "benchmarks.gpu.speed", kind, str(checkpoint), device, deadline=deadline, settings={})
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
    parser.add_argument("--dry-run", action="store_true", help="try this command on the CPU with tiny shapes")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop whatever is still running then (default 7.5)")
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no NVIDIA card; --dry-run needs none")
    start, allowed = time.monotonic(), 60 * args.minutes
    device, settings = ("cpu", {"TRITON_INTERPRET": "1"}) if args.dry_run else ("cuda", {})

    tests = checks.collect(DRY_RUN_TESTS if args.dry_run else "", start + allowed)
    alone = [test for test in tests if "alone_on_the_card" in test]
    outcomes = checks.run([test for test in tests if test not in alone], start + TESTS_SHARE * allowed, settings)
    for test in alone:
        outcomes |= checks.run([test], start + allowed, settings)
    hardware = "no GPU (dry run)" if args.dry_run else torch.cuda.get_device_name()
    lines = "".join(json.dumps(record) + "\n" for record in checks.records(outcomes, hardware, torch.__version__))
    if not args.dry_run:
        print(lines, end="")
        with (ROOT / "compat_matrix" / "runs.jsonl").open("a") as runs:
            runs.write(lines)
        subprocess.run([sys.executable, "-m", "compat_matrix", "--offline"], cwd=ROOT, check=True)

    with TemporaryDirectory() as folder:
        figures = measure(Path(folder), device, start + allowed)
    passed = set(outcomes.values()) <= {"passed", "skipped"}
    if args.dry_run:
        report(figures, bandwidth=0)
        print("\nA dry run: these figures say nothing of a GPU, and nothing was recorded.")
        return 0 if passed and len(figures) == 6 else 1
    card = torch.cuda.get_device_properties()
    met = report(figures, bandwidth=2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8)
    return 0 if passed and met else 1


if __name__ == "__main__":
    sys.exit(main())
