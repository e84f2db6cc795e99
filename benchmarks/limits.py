"""Each of the server's stated limits at a tenth, in full, and ten times over, under a cap on its memory.

    python -m benchmarks.limits [--list] [NAME...]

A NAME is a limit's or a server's, and may have wildcards. The models are tiny random ones, so that the cost is the
server's own. Times are CPU seconds of the server and its worker, and memory is the growth of the server's peak.
Linux only. Exits 1 if a request within a limit fails or is out of proportion, or if one beyond it is not refused
quickly.
"""

import argparse
import asyncio
import base64
import json
import math
import resource
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from core_engine.config import sampling
from core_engine.config.args import EngineArgs
from core_engine.engine.structured.grammar import MAX_GRAMMAR_CHARACTERS
from core_engine.server import settings

from benchmarks.served import Served, send, serving, watch_health, written
from tests.adapters.made import adapter
from tests.images.families import build
from tests.tiny import EOS, tiny_checkpoint

MIB = 2**20
LENGTH = 8192
CAP_BYTES = 3 * 2**30
"""Beyond what the idle server has mapped."""
REFUSAL_SECONDS = 1.0
DROPPED = 499
"""In place of a status. Beyond --max-connections, one that has yet to send its request gives way."""
SLACK = 3
"""Ten times the input may take this many times ten as long."""
TEXT, CHAT, TOKENIZE, COUNT = "/v1/completions", "/v1/chat/completions", "/tokenize", "/v1/messages/count_tokens"
SAID = {"role": "user", "content": "a"}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
BUDGET, SMALL_BUDGET, PENDING, CONNECTIONS = settings.ServerSettings.request_memory_bytes, 128 * MIB, 200, 32
DEFAULTS = EngineArgs(model="any")
PIXELS = DEFAULTS.max_image_pixels

Json = dict[str, Any]


class Limit(NamedTuple):
    name: str
    size: int
    """The largest that passes, less the request's other parts."""
    path: str
    body: Callable[[int], Json | str | list[Json]]
    """A list of them is sent at once."""


class Setup(NamedTuple):
    limits: tuple[Limit, ...]
    flags: tuple[str, ...] = ()
    model: str = "text"
    budget: int = BUDGET


class Trial(NamedTuple):
    status: int
    seconds: float
    mebibytes: float
    health: float


def completion(**fields: Any) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 4} | fields


def nested(opening: str, middle: str, closing: str, field: str) -> Callable[[int], str]:
    return lambda n: f'{{"prompt": "a", "{field}": {opening * n}{middle}{closing * n}}}'


def tools(count: int) -> list[dict[str, Any]]:
    return [{"function": {"name": f"f{number}"}} for number in range(count)]


def stops(count: int, length: int) -> list[str]:
    return [f"{number:e>{length}}" for number in range(count)]


def words(length: int) -> str:
    return ("the quick brown fox " * (length // 20 + 1))[:length]


def png(pixels: int, shade: int = 0, padding: int = 0) -> str:
    """Of one colour. One beyond the limit has a bit to a pixel, or it would take long to make."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    side, is_rgb = math.isqrt(pixels), pixels <= PIXELS
    row = b"\0" + bytes([shade]) * (3 * side if is_rgb else -(-side // 8))
    header = struct.pack(">II5B", side, side, *((8, 2) if is_rgb else (1, 0)), 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(row * side, 1)), (b"IEND", b"")]
    file = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*one) for one in chunks) + bytes(padding)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def showing(*urls: str) -> Json:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def calling(count: int) -> Json:
    return {"messages": [SAID, {"role": "assistant", "tool_calls": [CALL] * count}]}


def unlimited(samples: int) -> Json:
    """It states no max_tokens, and ends after 301."""
    ending = {"min_tokens": 300, "logit_bias": {EOS: 100}}
    return {"messages": [SAID], "n": samples, "logprobs": True, "top_logprobs": 20} | ending


def scored(tokens: int, prompts: int) -> Json:
    return completion(prompt=[[5] * tokens] * prompts, prompt_logprobs=20)


def loading(folder: Path, rank: int, number: int = 0) -> Json:
    if not (path := folder / f"rank{rank}").exists():
        adapter(folder / "text", path, r=rank)
    return {"lora_name": f"a{number}", "lora_path": path.name, "load_inplace": True}


GENERATING = (
    Limit("body bytes", settings.MAX_BODY_BYTES - 99, TEXT, lambda n: completion(metadata="a" * n)),
    Limit("JSON values", settings.MAX_JSON_VALUES - 9, TEXT, lambda n: completion(allowed_token_ids=[5] * n)),
    Limit("JSON parts", settings.MAX_JSON_PARTS - 9, TEXT, lambda n: completion(metadata=[{}] * n)),
    Limit("JSON nesting", 199, TEXT, nested("[", "", "]", "metadata")),
    Limit("schema nesting", 62, TEXT, nested('{"items":', "{}", "}", "guided_json")),
    Limit("grammar", MAX_GRAMMAR_CHARACTERS - 99, TEXT, lambda n: completion(guided_choice=[words(n)])),
    Limit("unknown fields", settings.MAX_UNKNOWN_FIELDS, TEXT, lambda n: completion(**dict.fromkeys(stops(n, 9), 1))),
    Limit("cache_salt", 1024, TEXT, lambda n: completion(cache_salt="a" * n)),
    Limit("request_id", 128, TEXT, lambda n: completion(request_id="a" * n)),
    Limit("prompts", settings.MAX_PROMPTS, TEXT, lambda n: completion(prompt=["a"] * n)),
    Limit("samples", settings.MAX_SAMPLES, TEXT, lambda n: completion(n=n)),
    Limit("best_of", settings.MAX_SAMPLES, TEXT, lambda n: completion(best_of=n)),
    Limit("sequences", settings.MAX_SEQUENCES, TEXT, lambda n: completion(prompt=["a"] * (n // 32), n=32)),
    Limit("messages", settings.MAX_MESSAGES, TOKENIZE, lambda n: {"messages": [SAID] * n}),
    Limit("calls", settings.MAX_MESSAGES, TOKENIZE, calling),
    Limit("messages in Messages", settings.MAX_MESSAGES, COUNT, lambda n: {"messages": [SAID] * n}),
    Limit("items in Responses", settings.MAX_MESSAGES, "/v1/responses", lambda n: _reply_to_items(n)),
    Limit("tools", settings.MAX_TOOLS, TOKENIZE, lambda n: {"messages": [SAID], "tools": tools(n)}),
    Limit("stops", settings.MAX_STOPS, TEXT, lambda n: completion(stop=stops(n, 1024), n=128)),
    Limit("stop characters", settings.MAX_STOP_CHARACTERS, TEXT, lambda n: completion(stop=stops(256, n), n=128)),
    Limit("stop ids", settings.MAX_STOPS, TEXT, lambda n: completion(stop_token_ids=list(range(n)))),
    Limit("bad words", sampling.MAX_BAD_WORDS, TEXT, lambda n: completion(bad_words=stops(n, 256))),
    Limit("bad word characters", sampling.MAX_BAD_WORD_CHARACTERS, TEXT, lambda n: completion(bad_words=stops(99, n))),
    Limit("prompt_logprobs", settings.MAX_LOGPROBS, TEXT, lambda n: completion(prompt=[5] * 1000, prompt_logprobs=n)),
    Limit("logprobs", settings.MAX_LOGPROBS, TEXT, lambda n: completion(logprobs=n, n=128)),
    Limit("logit_bias", settings.MAX_BIASES, TEXT, lambda n: completion(logit_bias=dict.fromkeys(range(n), 1))),
    Limit("characters", settings.LONG_TEXT_CHARACTERS, TOKENIZE, lambda n: {"prompt": words(n)}),
    Limit("characters, no spaces", settings.LONG_TEXT_CHARACTERS, TOKENIZE, lambda n: {"prompt": "q" * n}),
    Limit(
        "characters to truncate",
        settings.LONG_TEXT_CHARACTERS,
        TEXT,
        lambda n: completion(prompt=words(n), truncate_prompt_tokens=64),
    ),
    Limit("ids to detokenize", settings.LONG_TEXT_TOKENS, "/detokenize", lambda n: {"tokens": [300] * n}),
    Limit("prompt tokens", LENGTH - 4, TEXT, lambda n: completion(prompt=[5] * n)),
    Limit("max_tokens", LENGTH - 1, TEXT, lambda n: completion(prompt=[5], max_tokens=n, ignore_eos=True)),
    Limit("memory", 70, TEXT, partial(scored, 1000)),
)
TIGHT = (
    Limit("small budget", 40, TEXT, partial(scored, 100)),
    Limit("growing answers", 8, CHAT, unlimited),
    Limit("pending prompts", PENDING // 10, TEXT, lambda n: [completion(prompt=["a"] * 10, max_tokens=16)] * n),
)
CROWDED = (Limit("requests at once", CONNECTIONS * 7 // 8, TEXT, lambda n: [completion(max_tokens=64)] * n),)
IMAGES = (
    Limit("images", DEFAULTS.max_images, CHAT, lambda n: showing(*(png(4096, shade % 256) for shade in range(n)))),
    Limit("pixels in an image", PIXELS, CHAT, lambda n: showing(png(n))),
    Limit("pixels in a request", 4 * PIXELS, CHAT, lambda n: showing(*(png(n // 8, shade) for shade in range(8)))),
    Limit(
        "body bytes with images",
        settings.MAX_BODY_BYTES_WITH_IMAGES - 999,
        CHAT,
        lambda n: showing(png(4096, padding=n * 3 // 4)),
    ),
)
POOLING = (
    Limit("inputs to embed", settings.MAX_PROMPTS, "/v1/embeddings", lambda n: {"input": ["a"] * n}),
    Limit("documents", settings.MAX_PROMPTS, "/v1/rerank", lambda n: {"query": "a", "documents": ["b"] * n}),
    Limit(
        "characters to embed",
        settings.LONG_TEXT_CHARACTERS,
        "/v1/embeddings",
        lambda n: {"input": words(n), "truncate_prompt_tokens": 64},
    ),
)


def vision_checkpoint(folder: Path) -> None:
    build("gemma3", folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = LENGTH
    (folder / "config.json").write_text(json.dumps(config))


def setups(folder: Path) -> dict[str, Setup]:
    path = "/v1/load_lora_adapter"
    adapters = (
        Limit("adapter rank", DEFAULTS.max_lora_rank, path, partial(loading, folder)),
        Limit(
            "adapters loaded",
            DEFAULTS.max_cpu_loras,
            path,
            lambda n: [loading(folder, 4, number) for number in range(n)],
        ),
    )
    return {
        "text": Setup(GENERATING),
        "tight": Setup(TIGHT, ("--max-pending-requests", str(PENDING)), budget=SMALL_BUDGET),
        "crowded": Setup(CROWDED, ("--max-connections", str(CONNECTIONS))),
        "lora": Setup(adapters, ("--enable-lora", "--lora-folder", str(folder))),
        "pooling": Setup(POOLING, ("--runner", "pooling")),
        "vision": Setup(IMAGES, model="vision"),
    }


def _reply_to_items(count: int) -> dict[str, Any]:
    return {"input": [SAID] * count, "max_output_tokens": 1, "truncate_prompt_tokens": 64}


def peak_bytes(server: Served) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def cpu_seconds(server: Served) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (server.process, *server.process.children()))


async def status_of(server: Served, request: bytes) -> int:
    try:
        return await send(server.port, request)
    except (ConnectionError, EOFError):
        return DROPPED


async def trial(server: Served, limit: Limit, size: int) -> Trial:
    """Of several requests, the status is the highest."""
    body = limit.body(max(size, 1))
    requests = [written(limit.path, one) for one in (body if isinstance(body, list) else [body])]
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # the peak begins anew
    before, health = peak_bytes(server), [0.0]
    watching, started = asyncio.create_task(watch_health(server.port, health.append)), cpu_seconds(server)
    status = max(await asyncio.gather(*(status_of(server, request) for request in requests)))
    seconds = cpu_seconds(server) - started
    await asyncio.sleep(0.1)  # a poll that was held up ends
    watching.cancel()
    return Trial(status, seconds, max(peak_bytes(server) - before, 0) / MIB, max(health))


def problems_of(tenth: Trial, full: Trial, over: Trial, budget: int, *, is_crowd: bool) -> list[str]:
    found = {
        "fails within the limit": {tenth.status, full.status} != {200},
        "time out of proportion": full.seconds > 10 * SLACK * tenth.seconds + 0.5,
        "more memory than a request may take": full.mebibytes * MIB > budget / 2,
        "not refused": over.status not in ((400, 429, DROPPED) if is_crowd else (400, 413)),
        "refused slowly": over.seconds > REFUSAL_SECONDS + SLACK * full.seconds * is_crowd,  # its first are served
    }
    return [problem for problem, is_so in found.items() if is_so]


def try_all(model: Path, setup: Setup, limits: list[Limit]) -> int:
    failures = 0
    sizes = ("--kv-cache-memory-bytes", "64M", "--request-memory-bytes", str(setup.budget))
    with serving([str(model), *sizes, *setup.flags]) as server:
        for process in (server.process, *server.process.children()):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES,) * 2)
        for limit in limits:
            asyncio.run(trial(server, limit, limit.size // 100))  # what is made once
            trials = [asyncio.run(trial(server, limit, limit.size * tenths // 10)) for tenths in (1, 10, 100)]
            cells = [f"{one.status}, {one.seconds:.2f} s, {one.mebibytes:.0f} MiB" for one in trials]
            tenth, full, over = trials
            problems = problems_of(tenth, full, over, setup.budget, is_crowd=isinstance(limit.body(1), list))
            failures += len(problems)
            health = f"{max(one.health for one in trials):.2f} s"
            print("|", " | ".join([limit.name, *cells, health]), "|", ", ".join(problems), flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME")
    parser.add_argument("--list", action="store_true", help="Print the servers and their limits.")
    args, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        every = setups(folder := Path(name).resolve())
        rows = [(server, limit) for server, setup in every.items() for limit in setup.limits]
        chosen = set()
        for pattern in args.names:
            if not (
                found := {row for row in rows if fnmatchcase(row[0], pattern) or fnmatchcase(row[1].name, pattern)}
            ):
                parser.error(f"no limit or server is called {pattern!r}; --list prints their names")
            chosen |= found
        if args.list:
            print(*(f"{server}: {limit.name}" for server, limit in rows if (server, limit) in chosen), sep="\n")
            return 0
        tiny_checkpoint(folder / "text", max_position_embeddings=LENGTH, vocab_size=settings.MAX_BIASES)
        print("| limit | a tenth | in full | ten times | slowest /health |\n|---|---|---|---|---|")
        for server, setup in every.items():
            if limits := [limit for limit in setup.limits if (server, limit) in chosen]:
                if setup.model == "vision":
                    vision_checkpoint(folder / "vision")
                failures += try_all(folder / setup.model, setup, limits)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
