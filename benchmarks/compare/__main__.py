"""Times core-engine beside its peers on the same weights and prompts, taking turns, and prints tokens a second."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.compare import checkpoints
from benchmarks.compare.limits import Limits
from benchmarks.compare.shapes import SHAPES

CACHE = Path(os.environ["PEERS_CACHE"])
AVX2_ONLY = {
    "CORE_ENGINE_MAX_ISA": "avx2_int16",  # which needs nothing past AVX2
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Engine:
    def __init__(self, name: str, python: list[str], path: Path) -> None:
        self.name, self.log = name, CACHE / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*python, "-m", "benchmarks.compare.worker", name, path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def generate(self, prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], float]:
        print(json.dumps([prompts, new_tokens]), file=self.process.stdin, flush=True)
        reply = self.process.stdout and self.process.stdout.readline()
        if not reply:
            sys.exit(f"{self.log.read_text()[-2000:]}\n{self.name} stopped; all its output is in {self.log}")
        tokens, seconds = json.loads(reply)
        if [len(row) for row in tokens] != [new_tokens] * len(prompts):
            sys.exit(f"{self.name} did not return {new_tokens} tokens for each of {len(prompts)} prompts")
        return tokens, seconds

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> float:
        return self.generate(prompts, new_tokens)[1]


def draw(rng: random.Random, count: int, length: int) -> list[list[int]]:
    """Fresh prompts, so that no cache has seen them."""
    return [[rng.randrange(100, 49_000) for _ in range(length)] for _ in range(count)]


def decode_after(engine: Engine, prompts: list[list[int]], steps: int) -> float:
    engine.seconds(prompts, 1)  # fills the prefix cache, so the subtraction below takes away little
    return steps / (engine.seconds(prompts, steps + 1) - engine.seconds(prompts, 1))


WORKLOADS: dict[str, Callable[[Engine, random.Random], float]] = {
    "decode": lambda engine, rng: decode_after(engine, draw(rng, 1, 8), 128),
    "prefill": lambda engine, rng: 512 / engine.seconds(draw(rng, 1, 512), 1),
    "batch": lambda engine, rng: 32 * 128 / engine.seconds(draw(rng, 32, 128), 128),
    "long": lambda engine, rng: decode_after(engine, draw(rng, 1, 2048), 64),
}


def start(args: argparse.Namespace, checkpoint: checkpoints.Checkpoint) -> list[Engine]:
    native_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text() and not args.avx2
    launches = {
        "core_engine": ([args.python], checkpoint.folder),
        "llama_cpp": ([sys.executable], checkpoint.gguf if native_bf16 else checkpoint.gguf_f16),
        "openvino": (["unshare", "-rn", sys.executable], checkpoint.gguf_f16),  # no network, so no telemetry
        "transformers": ([sys.executable], checkpoint.folder),
    }
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    engines = []
    for name in ["core_engine"] * bool(args.python) + args.peers:
        if name == "transformers" and args.bits == 4:
            continue
        engine = Engine(name, *launches[name])
        [tokens], _ = engine.generate([tokenizer.encode("one, two, three, four, five,")], 4)
        if args.model == "smollm2" and (text := tokenizer.decode(tokens)) != " six, seven,":
            sys.exit(f"{name} is not running this model: it counts on from five with {text!r}")
        engine.seconds(draw(random.Random("warm"), 32, 16), 4)
        engines.append(engine)
    return engines


def main() -> None:
    peers = ["llama_cpp", "openvino", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter with core-engine installed; without it, only the peers run")
    parser.add_argument("--model", choices=["smollm2", "1b", *SHAPES], default="smollm2")
    parser.add_argument("--bits", type=int, choices=[16, 4], default=16)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2")
    parser.add_argument("--limits", action="store_true", help="also measure the limits before each round (x86-64)")
    parser.add_argument("--json", type=Path, help="also write {engine: {workload: tokens a second}} here")
    args = parser.parse_args()
    if args.model in SHAPES and (args.bits != 16 or args.limits or "openvino" in args.peers):
        parser.error("a family's shape takes 16 bits, no --limits, and --peers without openvino")
    if args.avx2:
        os.environ.update(AVX2_ONLY)

    checkpoint = checkpoints.prepare(args.model, args.bits, CACHE)
    limits = Limits(checkpoint.folder, args.bits, args.avx2, CACHE) if args.limits else None
    engines = start(args, checkpoint)
    rates: dict[str, dict[str, float]] = {engine.name: {} for engine in engines}
    ceilings = {}
    for workload in args.workloads:
        rounds: dict[str, list[float]] = {name: [] for name in rates}
        allowed = []
        for turn in range(args.rounds):
            if limits:
                allowed.append(limits.tokens_a_second(workload))
            first = turn % len(engines)  # no engine always goes first
            for engine in engines[first:] + engines[:first]:
                rounds[engine.name].append(WORKLOADS[workload](engine, random.Random(f"{workload} {turn}")))
        if allowed:
            ceilings[workload] = statistics.median(allowed)
        for name, samples in rounds.items():
            rates[name][workload] = statistics.median(samples)
            print(f"{workload}, {name}: {min(samples):.1f} to {max(samples):.1f}", file=sys.stderr)
    for engine in engines:
        engine.process.communicate()
    if args.json:
        args.json.write_text(json.dumps(rates, indent=2))

    rows = dict(rates)
    if others := [rates[name] for name in rates if name != "core_engine" and args.python]:
        rows["ratio to best peer"] = {w: rates["core_engine"][w] / max(r[w] for r in others) for w in args.workloads}
    if ceilings:
        rows["limit"] = ceilings
    if ceilings and args.python:
        rows["share of the limit"] = {w: rates["core_engine"][w] / ceilings[w] for w in args.workloads}
    print(f"| {args.model}, {args.bits} bits | {' | '.join(args.workloads)} |\n|{'---|' * (len(args.workloads) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.4g}' for value in row.values())} |")


if __name__ == "__main__":
    main()
