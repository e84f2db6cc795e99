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

from benchmarks.served import serving
from benchmarks.server_throughput import bare_rate

ROUNDS = 3


def streamed(url: str, victim: psutil.Process | None) -> tuple[str, float]:
    """The text, and the longest gap in it."""
    body = {"prompt": "Once upon a time", "max_tokens": 100, "seed": 0, "ignore_eos": True, "stream": True}
    text, times = "", []
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None, trust_env=False) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                times.append(time.perf_counter())
                if victim and len(times) == 5:
                    victim.kill()
    return text, max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    urls, servers = {}, {}
    with ExitStack() as stack:
        for name, flag in {"in the server": "--no-isolate-workers", "apart": "--isolate-workers"}.items():
            started = time.perf_counter()
            served = stack.enter_context(serving([*sys.argv[1:], flag]))
            print(f"{name}: serving after {time.perf_counter() - started:.1f} s")
            urls[name], servers[name] = served.url, served.process
        for clients, tokens in ((1, 128), (32, 32)):
            rates: dict[str, list[float]] = {name: [] for name in urls}
            for seed in range(ROUNDS + 1):  # they take turns, so that a busy machine slows both
                for name, url in urls.items():
                    sizes = {"num_requests": clients, "concurrency": clients, "output_tokens": tokens}
                    rates[name].append(asyncio.run(bare_rate(Load(url=url, seed=seed, prompt_words=8, **sizes))))
            for name, each in rates.items():
                print(f"{name}: {clients} clients get {statistics.median(each[1:]):.0f} tokens/s")
        for name, server in servers.items():
            private = sum(one.memory_full_info().uss for one in (server, *server.children()))
            print(f"{name}: {private / 2**20:.0f} MiB of private memory")
        [worker] = servers["apart"].children()
        (expected, _), (text, gap) = streamed(urls["apart"], None), streamed(urls["apart"], worker)
        print(f"with its worker killed, a stream waits {gap:.1f} s; its text is the same: {text == expected}")


if __name__ == "__main__":
    main()
