"""What it costs `serve` to keep its worker in a process of its own, and how long a stream waits when that is killed.

python -m benchmarks.worker_process MODEL [engine flags]
"""

import asyncio
import json
import statistics
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

import httpx
import psutil
from core_engine.cli.load_test import Load

from benchmarks.served import Served, serving
from benchmarks.server_throughput import bare_rate

ROUNDS = 3
TOKENS = 32


def streamed(url: str, victim: psutil.Process | None) -> tuple[str, float]:
    """The text, and the longest gap in it."""
    body = {"prompt": "Once upon a time", "max_tokens": TOKENS, "seed": 0, "ignore_eos": True, "stream": True}
    text, times = "", []
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None, trust_env=False) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                times.append(time.perf_counter())
                if victim and len(times) == 5:
                    victim.kill()
    return text, max(later - earlier for earlier, later in pairwise(times))


def processes(server: Served) -> list[psutil.Process]:
    return [server.process, *server.process.children()]


def processor_seconds(server: Served) -> float:
    return float(sum(sum(one.cpu_times()[:2]) for one in processes(server)))


def one_round(server: Served, clients: int, seed: int) -> tuple[float, float]:
    """Tokens a second, and the processor's milliseconds for each, which a busy machine changes less."""
    load = Load(
        url=server.url, num_requests=clients, concurrency=clients, prompt_words=4, output_tokens=TOKENS, seed=seed
    )
    before = processor_seconds(server)
    rate = asyncio.run(bare_rate(load))
    return rate, 1000 * (processor_seconds(server) - before) / (clients * TOKENS)


def main() -> None:
    servers = {}
    with ExitStack() as stack:
        for name, flag in {"in the server": "--no-isolate-workers", "apart": "--isolate-workers"}.items():
            servers[name] = server = stack.enter_context(serving([*sys.argv[1:], flag]))
            private = sum(one.memory_info().rss for one in processes(server)) / 2**20
            print(f"{name}: {processor_seconds(server):.1f} processor seconds to start, {private:.0f} MiB resident")
        for clients in (1, 8):
            # They take turns, so that a busy machine slows both. The first round warms up.
            rounds = [[one_round(one, clients, seed) for one in servers.values()] for seed in range(ROUNDS + 1)]
            for name, own in zip(servers, zip(*rounds[1:], strict=True), strict=True):
                rate, cost = map(statistics.median, zip(*own, strict=True))
                print(f"{name}, {clients} clients: {rate:.0f} tokens/s, {cost:.1f} processor ms a token")
        [worker] = server.process.children()
        (expected, _), (text, gap) = streamed(server.url, None), streamed(server.url, worker)
        print(f"with its worker killed, a stream waits {gap:.1f} s; its text is the same: {text == expected}")


if __name__ == "__main__":
    main()
