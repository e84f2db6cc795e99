"""Times core-engine beside llama.cpp on the same weights and prompts, taking turns, and prints a table."""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
from pathlib import Path

import gguf
from transformers import AutoTokenizer

from benchmarks.compare import models
from benchmarks.compare.engines import THREADS_VARIABLE
from benchmarks.compare.limits import Costs, Machine, Peaks
from benchmarks.compare.timers import LlamaBench, Worker
from benchmarks.compare.workloads import LIMIT, OURS, WORKLOADS

CACHE = Path(os.environ["PEERS_CACHE"])
MODELS = ["qwen3.5-0.8b", "qwen3-0.6b", "gemma3-270m", "qwen3-moe-cut", "gpt-oss-cut", "granite-moe"]
FILE_TYPES = [kind.name.removeprefix("MOSTLY_") for kind in gguf.LlamaFileType if kind.name.startswith("MOSTLY_")]

Rates = dict[str, float]
"""Tokens a second of each engine, and of the limit."""


def count_cores(python: str) -> int:
    """Those that this process may use, within a container's quota. Both engines' defaults leave hyperthreads out."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    asking = f"from core_engine.machine import within_cpu_quota; print(within_cpu_quota({cores}))"
    return int(subprocess.check_output([python, "-c", asking]))


def start(
    args: argparse.Namespace, model: str, folder: Path, file: Path, dense: bool
) -> dict[str, Worker | LlamaBench]:
    launches = {
        OURS: ([args.python], folder if dense else file),
        "llama_cpp": ([sys.executable], file),
        "openvino": (["unshare", "-rn", sys.executable], file),  # no network, so no telemetry
    }
    engines = [OURS] if args.llama_bench else [OURS, args.peer]
    workers = {name: Worker(name, *launches[name], CACHE / f"{name}.log") for name in engines}
    if model in models.PUBLISHED:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for name, worker in workers.items():
            [tokens], _ = worker.generate([tokenizer.encode("one, two, three, four, five,")], 4)
            if (text := tokenizer.decode(tokens)) != " six, seven,":
                sys.exit(f"{name} is not running this model: it counts on from five with {text!r}")
    return {**workers, **({"llama-bench": LlamaBench(args.llama_bench, file)} if args.llama_bench else {})}


def measure(args: argparse.Namespace, model: str, weights: str, machine: Machine | None) -> dict[str, Rates]:
    dense = weights == "16"
    # llama.cpp is faster on float16, unless the processor multiplies bfloat16. OpenVINO reads only float16.
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text() and args.peer != "openvino"
    folder = models.folder_of(model, CACHE)
    file = models.gguf_of(model, ("BF16" if native else "F16") if dense else weights, CACHE)
    costs, timers = Costs(folder, file), start(args, model, folder, file, dense)
    samples: dict[str, dict[str, list[float]]] = {name: {} for name in args.workloads}
    peaks: list[Peaks] = []
    for number, name in enumerate(args.workloads):
        workload = WORKLOADS[name]
        if machine:
            peaks.append(machine.peaks())
        for turn in range(args.rounds * workload.rounds):
            for engine in list(timers)[:: -1 if (number + turn) % 2 else 1]:  # no engine always goes first
                if rate := timers[engine].rate(workload, random.Random(f"{name} {turn}")):
                    samples[name].setdefault(engine, []).append(rate)
    for timer in timers.values():
        timer.close()
    rates = {name: {engine: statistics.median(all_) for engine, all_ in row.items()} for name, row in samples.items()}
    if peaks:  # the best of each, so that a busy moment of the host cannot flatter a share
        best = Peaks(*map(max, zip(*peaks, strict=True)))
        print(f"Peaks beside {model}, {weights}: {best}", file=sys.stderr)
        for name in rates:
            rates[name][LIMIT] = costs.tokens_a_second(WORKLOADS[name], best)
    return rates


def cell(rates: Rates) -> str:
    ours, peers = rates[OURS], [rate for engine, rate in rates.items() if engine not in (OURS, LIMIT)]
    shown = " / ".join(f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}" for rate in (ours, *peers))
    share = f", {ours / rates[LIMIT]:.0%}" if LIMIT in rates else ""
    if ours > rates.get(LIMIT, ours):
        share = ", above the measured limit: was the machine busy?"
    return f"**{ours / peers[0]:.2f}** ({shown}{share})" if peers else f"ours alone ({shown}{share})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/compare/run", description=__doc__)
    parser.add_argument("--python", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--models", nargs="+", choices=[*models.SHAPES, *models.PUBLISHED], default=MODELS)
    parser.add_argument(
        "--weights", nargs="+", choices=["16", *FILE_TYPES], default=["16", "Q4_K_M"], metavar="16|GGUF_TYPE"
    )
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--peer", choices=["llama_cpp", "openvino"], default="llama_cpp")
    peer.add_argument("--llama-bench", type=Path, metavar="PATH", help="the peer is this build, which times no batch")
    parser.add_argument("--rounds", type=int, default=1, help="decode has five times as many; medians are reported")
    parser.add_argument("--json", type=Path, help="also write the rates here, for plot.py")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.llama_bench and not args.llama_bench.is_file():
        parser.error(f"{args.llama_bench} is not a file; give the path of the llama-bench program")
    os.environ[THREADS_VARIABLE] = os.environ.get(THREADS_VARIABLE) or str(count_cores(args.python))

    machine = Machine(CACHE) if platform.machine() == "x86_64" else None
    name = args.llama_bench or args.peer.replace("_", ".")
    print(f"The ratio, then our and {name}'s tokens a second, and our share of the machine's limit.\n")
    print(f"| model | weights | {' | '.join(args.workloads)} |\n|{'---|' * (len(args.workloads) + 2)}", flush=True)
    table: dict[str, dict[str, dict[str, Rates]]] = {}
    for weights in args.weights:
        for model in args.models:
            row = table.setdefault(weights, {})[model] = measure(args, model, weights, machine)
            print(f"| {model} | {weights} | {' | '.join(map(cell, row.values()))} |", flush=True)
            if args.json:
                args.json.write_text(json.dumps(table, indent=2))


if __name__ == "__main__":
    main()
