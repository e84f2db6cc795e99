"""Each of the server's stated limits at a tenth, in full, and ten times over, under a cap on its memory.

    python -m benchmarks.limits [--only WORD]

The model is a tiny random one, so that the cost is the server's own. Times are CPU seconds of the server and its
worker, and memory is the growth of the server's peak. Linux only. Exits 1 if a request
within a limit fails or is out of proportion, or if one beyond it is not refused quickly.
"""

import argparse
import asyncio
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from core_engine.config import sampling
from core_engine.engine.structured.grammar import MAX_GRAMMAR_CHARACTERS
from core_engine.server import settings

from benchmarks.served import Served, send, serving, watch_health, written
from tests.tiny import tiny_checkpoint

MIB = 2**20
LENGTH = 8192
CAP_BYTES = 3 * 2**30
"""Beyond what the idle server has mapped."""
REFUSAL_SECONDS = 1.0
SLACK = 3
"""Ten times the input may take this many times ten as long."""
TEXT, CHAT, TOKENIZE, COUNT = "/v1/completions", "/v1/chat/completions", "/tokenize", "/v1/messages/count_tokens"
SAID = {"role": "user", "content": "a"}


class Limit(NamedTuple):
    name: str
    size: int
    """The largest that passes, less the request's other parts."""
    path: str
    body: Callable[[int], dict[str, Any] | str]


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
    Limit("sequences", settings.MAX_SEQUENCES, TEXT, lambda n: completion(prompt=["a"] * (n // 32), n=32)),
    Limit("messages", settings.MAX_MESSAGES, TOKENIZE, lambda n: {"messages": [SAID] * n}),
    Limit("messages in Messages", settings.MAX_MESSAGES, COUNT, lambda n: {"messages": [SAID] * n}),
    Limit("items in Responses", settings.MAX_MESSAGES, "/v1/responses", lambda n: _reply_to_items(n)),
    Limit("tools", settings.MAX_TOOLS, TOKENIZE, lambda n: {"messages": [SAID], "tools": tools(n)}),
    Limit("stops", settings.MAX_STOPS, TEXT, lambda n: completion(stop=stops(n, 1024), n=128)),
    Limit("stop characters", settings.MAX_STOP_CHARACTERS, TEXT, lambda n: completion(stop=stops(256, n), n=128)),
    Limit("stop ids", settings.MAX_STOPS, TEXT, lambda n: completion(stop_token_ids=list(range(n)))),
    Limit("bad words", sampling.MAX_BAD_WORDS, TEXT, lambda n: completion(bad_words=stops(n, 256))),
    Limit("logprobs", settings.MAX_LOGPROBS, TEXT, lambda n: completion(logprobs=n, n=128)),
    Limit("logit_bias", settings.MAX_BIASES, TEXT, lambda n: completion(logit_bias=dict.fromkeys(range(n), 1))),
    Limit("characters", settings.LONG_TEXT_CHARACTERS, TOKENIZE, lambda n: {"prompt": words(n)}),
    Limit("characters, no spaces", settings.LONG_TEXT_CHARACTERS, TOKENIZE, lambda n: {"prompt": "q" * n}),
    Limit("ids to detokenize", settings.LONG_TEXT_TOKENS, "/detokenize", lambda n: {"tokens": [300] * n}),
    Limit("prompt tokens", LENGTH - 4, TEXT, lambda n: completion(prompt=[5] * n)),
    Limit("memory, in scored prompts", 70, TEXT, lambda n: completion(prompt=[[5] * 1000] * n, prompt_logprobs=20)),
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


def _reply_to_items(count: int) -> dict[str, Any]:
    return {"input": [SAID] * count, "max_output_tokens": 1, "truncate_prompt_tokens": 64}


def peak_bytes(server: Served) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def cpu_seconds(server: Served) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (server.process, *server.process.children()))


async def trial(server: Served, request: bytes) -> Trial:
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # the peak begins anew
    before, health = peak_bytes(server), [0.0]
    watching, started = asyncio.create_task(watch_health(server.port, health)), cpu_seconds(server)
    status = await send(server.port, request)
    seconds = cpu_seconds(server) - started
    await asyncio.sleep(0.1)  # a poll that was held up ends
    watching.cancel()
    return Trial(status, seconds, max(peak_bytes(server) - before, 0) / MIB, max(health))


def problems_of(tenth: Trial, full: Trial, over: Trial) -> list[str]:
    found = {
        "fails within the limit": {tenth.status, full.status} != {200},
        "time out of proportion": full.seconds > 10 * SLACK * tenth.seconds + 0.5,
        "more memory than a request may take": full.mebibytes * MIB > settings.ServerSettings.request_memory_bytes / 2,
        "not refused": over.status not in (400, 413),
        "refused slowly": over.seconds > REFUSAL_SECONDS,
    }
    return [problem for problem, is_so in found.items() if is_so]


def try_all(flags: list[str], limits: list[Limit]) -> int:
    failures = 0
    with serving(flags) as server:
        for process in (server.process, *server.process.children()):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES,) * 2)
        for limit in limits:
            asyncio.run(trial(server, written(limit.path, limit.body(max(limit.size // 100, 1)))))  # what is made once
            sizes = (limit.size // 10, limit.size, limit.size * 10)
            trials = [asyncio.run(trial(server, written(limit.path, limit.body(size)))) for size in sizes]
            cells = [f"{one.status}, {one.seconds:.2f} s, {one.mebibytes:.0f} MiB" for one in trials]
            failures += len(problems := problems_of(*trials))
            health = f"{max(one.health for one in trials):.2f} s"
            print("|", " | ".join([limit.name, *cells, health]), "|", ", ".join(problems), flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="Try only the limits whose name has this in it.")
    only, failures = parser.parse_args().only, 0
    with tempfile.TemporaryDirectory() as folder:
        tiny_checkpoint(folder, max_position_embeddings=LENGTH, vocab_size=settings.MAX_BIASES)
        print("| limit | a tenth | in full | ten times | slowest /health |\n|---|---|---|---|---|")
        for flags, limits in (([], GENERATING), (["--runner", "pooling"], POOLING)):
            if chosen := [limit for limit in limits if only in limit.name]:
                failures += try_all([folder, "--kv-cache-memory-bytes", "64M", *flags], chosen)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
