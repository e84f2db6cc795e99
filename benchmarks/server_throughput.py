"""Streaming clients' throughput as a share of the offline batch's, on the same prompts.

    python -m benchmarks.server_throughput MODEL [--clients 32] [engine flags]

The clients run on this machine and take CPU time from the model, so two kinds are timed: bare sockets, which read
every chunk and parse at the end, and httpx as in `bench --url`. Exits 1 if the bare ones are below the target.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import time
from dataclasses import replace
from urllib.parse import urlsplit

from core_engine import LLM, SamplingParams
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.cli.load_test import Load, measure, prompts_of

from benchmarks.served import serving

TARGET = 0.85


def offline_rate(llm: LLM, load: Load) -> float:
    params = SamplingParams(temperature=0, max_tokens=load.output_tokens, ignore_eos=True)
    started = time.perf_counter()
    results = llm.generate(prompts_of(load), params, use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)


async def bare_rate(load: Load) -> float:
    address = urlsplit(load.url)
    settings: dict[str, object] = {"max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}

    async def tokens(prompt: str) -> int:
        body = json.dumps({"prompt": prompt, **settings})
        headers = (
            f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        if not (usage := re.search(rb'"completion_tokens":(\d+)', reply)):
            raise RuntimeError(f"a request failed: {reply[-500:]!r}")
        return int(usage[1])

    started = time.perf_counter()
    return sum(await asyncio.gather(*map(tokens, prompts_of(load)))) / (time.perf_counter() - started)


def httpx_rate(load: Load) -> float:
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

    rounds = []
    with LLM(**engine_options(engine_parser.parse_args(engine_flags))) as llm, serving(engine_flags) as server:
        for number in range(args.rounds + 1):  # they take turns, so that a busy machine slows all
            sizes = {"prompt_words": args.prompt_words, "output_tokens": args.output_tokens}
            load = Load(url=server.url, num_requests=args.clients, concurrency=args.clients, seed=number, **sizes)
            offline, bare = offline_rate(llm, load), asyncio.run(bare_rate(load))
            full = httpx_rate(replace(load, seed=number + args.rounds + 1))  # prompts that the server has not cached
            label = f"round {number}" if number else "warm-up"
            print(f"{label}: offline {offline:.0f}, bare clients {bare:.0f}, httpx clients {full:.0f} tokens/s")
            rounds.append((bare / offline, full / offline))
    bare, full = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"median share of offline: bare clients {bare:.1%} (target {TARGET:.0%}), httpx clients {full:.1%}")
    return int(bare < TARGET)


if __name__ == "__main__":
    sys.exit(main())
