"""A well-behaved client beside the heaviest legal requests, slow readers, silent connections and killed workers.

    python -m benchmarks.soak [MODEL] [--minutes 10] [flags of serve]

First comes an equal plain load: the same prompts and samples from as many clients, without what makes them heavy.
Exits 1 if the client misses an answer or gets another one, if its 99th-percentile gap between tokens is over 3 times
that under the plain load (restarts aside), if /health takes over 0.2 s, or if the server's memory grows.
"""

import argparse
import asyncio
import itertools
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
import numpy as np
from core_engine.server import settings
from core_engine.server.process import room_for_connections

from benchmarks.served import HOST, Served, send, serving, watch_health_apart, written

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ("--max-num-seqs", "32", "--kv-cache-memory-bytes", "512M")
GAP_RATIO, HEALTH_SECONDS, GROWTH = 3, 0.2, 1.1
SENDERS, SLOW_READERS, SILENT = 2, 2, 1100
PATIENCE_SECONDS = 8
"""A heavy request that takes longer is hung up on, so that every kind comes round within a minute."""
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
QUESTIONS = [{"prompt": f"Story {n}:", "seed": n, "max_tokens": 32, "ignore_eos": True} for n in range(4)]

Json = dict[str, Any]


class Kind(NamedTuple):
    path: str
    plain: Json
    burden: Json


@dataclass
class Record:
    gaps: list[tuple[float, float]] = field(default_factory=list)
    restarts: list[list[float]] = field(default_factory=list)
    health: list[float] = field(default_factory=list)
    resident: list[int] = field(default_factory=list)
    answers: int = 0
    misses: list[str] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)

    def usual_gap(self) -> float:
        calm = [b - a for a, b in self.gaps if not any(a < end and start < b for start, end in self.restarts)]
        return float(np.percentile(calm, 99)) if calm else float("inf")


def kinds() -> dict[str, Kind]:
    def words(length: int) -> str:
        return ("the quick brown fox " * (length // 20 + 1))[:length]

    short, said = {"prompt": "a", "max_tokens": 8}, [{"role": "user", "content": "a"}]
    many = short | {"prompt": [f"{number} a" for number in range(settings.MAX_PROMPTS)]}
    wide = {"n": settings.MAX_SAMPLES, "max_tokens": 32, "stream": True}
    stops = [f"{number:e>{settings.MAX_STOP_CHARACTERS}}" for number in range(settings.MAX_STOPS)]
    scored = short | {"prompt": [[100 + number] * 1000 for number in range(64)]}
    history = said * settings.MAX_MESSAGES
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(settings.MAX_TOOLS)]
    cut = {"truncate_prompt_tokens": 4}
    return {
        "grammar": Kind(TEXT, many, {"guided_choice": [words(249_000)]}),
        "stops": Kind(TEXT, short | wide, {"stop": stops}),
        "body": Kind(TEXT, short, {"metadata": "a" * (settings.MAX_BODY_BYTES - 99)}),
        "values": Kind(TEXT, short, {"allowed_token_ids": [300] * (settings.MAX_JSON_VALUES - 9)}),
        "prompt logprobs": Kind(TEXT, scored, {"prompt_logprobs": settings.MAX_LOGPROBS}),
        "tokenize": Kind("/tokenize", {"prompt": "a"}, {"prompt": words(settings.LONG_TEXT_CHARACTERS)}),
        "detokenize": Kind("/detokenize", {"tokens": [5]}, {"tokens": [300] * settings.LONG_TEXT_TOKENS}),
        "logprobs": Kind(CHAT, {"messages": said} | wide, {"logprobs": True, "top_logprobs": settings.MAX_LOGPROBS}),
        "tools": Kind(CHAT, {"messages": said, "max_tokens": 8} | cut, {"tools": tools, "tool_choice": "required"}),
        "biases": Kind(TEXT, short | wide, {"logit_bias": dict.fromkeys(range(settings.MAX_BIASES), 1)}),
        "messages": Kind("/v1/messages", {"messages": said, "max_tokens": 8} | cut, {"messages": history}),
        "responses": Kind(
            "/v1/responses", {"input": "a", "max_output_tokens": 8, "store": False} | cut, {"input": history}
        ),
    }


async def ask(http: httpx.AsyncClient, question: Json, gaps: list[tuple[float, float]]) -> str:
    text, last = "", None
    async with http.stream("POST", TEXT, json=question | {"stream": True}) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event, now = json.loads(line[6:]), time.monotonic()
                text += event["choices"][0]["text"] if "choices" in event else line
                gaps += [(last, now)] if last else []
                last = now
    return text


async def behave(http: httpx.AsyncClient, expected: list[str], record: Record, until: float) -> None:
    for question, answer in itertools.cycle(zip(QUESTIONS, expected, strict=True)):
        try:
            got = await ask(http, question, record.gaps)
        except httpx.HTTPError as error:
            got = repr(error)
            await asyncio.sleep(1)
        record.answers += got == answer
        record.misses += [got] * (got != answer)
        if time.monotonic() > until:
            return


async def burden(port: int, requests: Iterator[tuple[str, bytes]], record: Record, pause: float = 0) -> None:
    for name, request in requests:
        try:
            outcome = str(await asyncio.wait_for(send(port, request, pause=pause), PATIENCE_SECONDS))
        except TimeoutError:
            outcome = "hung up on"
        except (OSError, EOFError):
            outcome = "dropped"
        record.others[f"{name}: {outcome}"] += 1
        await asyncio.sleep(0.1)


async def keep_silent(port: int, number: int) -> None:
    await asyncio.sleep(number / 500)
    while True:
        with suppress(ConnectionError):
            reader, writer = await asyncio.open_connection(HOST, port)
            try:
                await reader.read()
            finally:
                writer.close()


async def kill_workers(server: Served, http: httpx.AsyncClient, record: Record) -> None:
    async def restarts() -> float:
        counts = re.findall(r"^vllm:replica_restarts_total\S* (\S+)", (await http.get("/metrics")).text, re.MULTILINE)
        return sum(map(float, counts))

    for due in itertools.count(time.monotonic() + 20, 60):
        # Never straight after a restart: a request that is being retried alone would get the blame.
        await asyncio.sleep(max(due - time.monotonic(), 20))
        before = await restarts()
        record.restarts.append(span := [time.monotonic(), float("inf")])
        max(server.process.children(recursive=True), key=lambda child: child.memory_info().rss).kill()
        while await restarts() == before:
            await asyncio.sleep(0.2)
        span[1] = time.monotonic()


async def watch_memory(server: Served, record: Record) -> None:
    while True:
        record.resident.append(server.process.memory_info().rss)
        await asyncio.sleep(1)


async def phase(server: Served, http: httpx.AsyncClient, expected: list[str], seconds: float, *, hard: bool) -> Record:
    record = Record()
    requests = {name: written(one.path, one.plain | (one.burden if hard else {})) for name, one in kinds().items()}
    turns = itertools.cycle(requests.items())
    long = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True} | ({"logprobs": 20} if hard else {})
    readings = itertools.repeat(("long stream", written(TEXT, long)))
    others: list[Coroutine[Any, Any, None]] = [watch_health_apart(server.port, record.health.append)]
    others += [watch_memory(server, record)]
    others += [burden(server.port, turns, record) for _ in range(SENDERS)]
    others += [burden(server.port, readings, record, pause=float(hard)) for _ in range(SLOW_READERS)]
    if hard:
        others += [kill_workers(server, http, record), *(keep_silent(server.port, n) for n in range(SILENT))]
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, others))
        await behave(http, expected, record, time.monotonic() + seconds)
        for task in tasks:
            task.cancel()
    return record


async def soak(server: Served, minutes: float) -> tuple[Record, Record]:
    async with httpx.AsyncClient(base_url=server.url, timeout=300, trust_env=False) as http:
        expected = [await ask(http, question, []) for question in QUESTIONS]
        plain = await phase(server, http, expected, 60 * min(minutes, 2), hard=False)
        return plain, await phase(server, http, expected, 60 * minutes, hard=True)


def report(plain: Record, hard: Record, minutes: float) -> bool:
    for outcome, count in sorted(hard.others.items()):
        print(f"  {outcome} x {count}")
    print("restarts took", ", ".join(f"{end - start:.1f} s" for start, end in hard.restarts))
    print("slowest polls of /health", ", ".join(f"{took:.3f} s" for took in sorted(hard.health)[-5:]))
    misses, gap, usual = plain.misses + hard.misses, hard.usual_gap(), plain.usual_gap()
    refused = [outcome for outcome in hard.others if re.search(r": (400|413|5\d\d)", outcome)]
    peaks = [part.max() / 2**20 for part in np.array_split(np.array(hard.resident), 3)]
    checks = {
        f"{hard.answers} answers right, {len(misses)} missed {misses[:1] or ''}": not misses,
        f"heavy requests that failed: {refused or 'none'}": not refused,
        f"99th-percentile gap {gap:.3f} s, {gap / usual:.2f} times the plain {usual:.3f} s": gap <= GAP_RATIO * usual,
        f"slowest of {len(hard.health)} polls of /health {max(hard.health):.3f} s (plain {max(plain.health):.3f} s)": (
            max(hard.health) <= HEALTH_SECONDS
        ),
    }
    memory = f"peak memory by thirds {', '.join(f'{peak:.0f}' for peak in peaks)} MiB"
    if minutes >= 3:
        checks[memory] = peaks[2] <= GROWTH * peaks[0]
    else:
        print(f"{memory}; not judged, as a third must see every kind of request")
    for text, holds in checks.items():
        print("ok    " if holds else "FAILED", text)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    args, flags = parser.parse_known_args()
    model = flags.pop(0) if flags and not flags[0].startswith("-") else MODEL
    room_for_connections(SILENT + 100)  # this process needs as many descriptors
    with serving([model, *FLAGS, *flags]) as server:
        plain, hard = asyncio.run(soak(server, args.minutes))
    return int(not report(plain, hard, args.minutes))


if __name__ == "__main__":
    sys.exit(main())
