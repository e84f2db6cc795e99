"""Streaming clients' throughput as a share of the offline batch's, on the same prompts.

    python benchmarks/server_throughput.py MODEL [--clients 32] [engine flags]

The clients run on this machine, so their CPU time counts against the server. Exits 1 below the target.
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from core_engine import LLM, SamplingParams
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.load_test import Load, measure, prompts_of

TARGET = 0.85


@contextmanager
def serving(arguments: list[str]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as log:
        command = [str(Path(sys.executable).with_name("core-engine")), "serve", *arguments, "--port", "0"]
        with subprocess.Popen(command, stderr=log) as server:
            try:
                while not (url := re.search(r"serving .* at (http://\S+)", Path(log.name).read_text())):
                    if server.poll() is not None:
                        sys.exit(Path(log.name).read_text())
                    time.sleep(0.2)
                yield url[1]
            finally:
                server.terminate()


def offline_rate(llm: LLM, load: Load) -> float:
    params = SamplingParams(temperature=0, max_tokens=load.output_tokens, ignore_eos=True)
    started = time.perf_counter()
    results = llm.generate(prompts_of(load), params, use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)


def served_rate(load: Load) -> float:
    report = asyncio.run(measure(load))
    if report["errors"]:
        sys.exit(f"requests failed: {report['errors']}")
    return float(report["output_tokens_per_second"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag, default in {"--clients": 32, "--prompt-words": 32, "--output-tokens": 128, "--rounds": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    args, engine_flags = parser.parse_known_args()
    engine_parser = argparse.ArgumentParser()
    add_engine_arguments(engine_parser)

    shares = []
    with LLM(**engine_options(engine_parser.parse_args(engine_flags))) as llm, serving(engine_flags) as url:
        for number in range(args.rounds + 1):  # the two alternate, so that a busy machine slows both
            sizes = {"prompt_words": args.prompt_words, "output_tokens": args.output_tokens}
            load = Load(url=url, num_requests=args.clients, concurrency=args.clients, seed=number, **sizes)
            offline, served = offline_rate(llm, load), served_rate(load)
            print(f"{f'round {number}' if number else 'warm-up'}: offline {offline:.0f}, served {served:.0f} tokens/s")
            shares.append(served / offline)
    share = statistics.median(shares[1:])
    print(f"median share {share:.1%}; the target is {TARGET:.0%}")
    return int(share < TARGET)


if __name__ == "__main__":
    sys.exit(main())
